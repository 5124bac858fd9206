import { get } from "../kit/api.js";
import { field } from "../kit/controls.js";
import { fill, h } from "../kit/dom.js";
import { notice } from "../kit/panels.js";
import { forget, recall, remember } from "../kit/tab.js";
import { refresh } from "../store.js";

export function keyPage() {
  const input = h("input", {
    type: "password",
    required: true,
    "data-focus": true,
    autocomplete: "off",
  });
  const undone = recall("refusal");
  const problem = h(
    "div",
    undone &&
      notice("bad", h("strong", "This key is no longer accepted"), h("p", undone.join(" "))),
  );

  async function onsubmit(event) {
    event.preventDefault();
    try {
      const key = input.value.trim();
      if (!/^[!-~]+$/.test(key)) throw new Error("A key is one word of ASCII, without its scope.");
      const { scope } = await get("access", { key });
      if (!scope) throw new Error("The server does not know this key.");
      if (scope === "metrics") throw new Error("This key may only read /metrics.");
      forget("refusal");
      remember("key", key);
      await refresh();
    } catch (error) {
      fill(problem, notice("bad", error.message));
      input.select();
    }
  }

  return h(
    "form.card.stack.gate",
    { onsubmit },
    h("h1", "This server needs a key"),
    h("p.muted", "An admin key opens everything. An infer key can list models and try them."),
    field("API key", input, "It is kept until this tab is closed."),
    problem,
    h("button.primary", "Continue"),
  );
}
