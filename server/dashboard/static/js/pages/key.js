import { checkAccess, setKey } from "../kit/api.js";
import { field } from "../kit/controls.js";
import { fill, h } from "../kit/dom.js";
import { notice } from "../kit/panels.js";

export function keyPage(onAccepted) {
  const input = h("input", {
    type: "password",
    required: true,
    "data-focus": true,
    autocomplete: "off",
  });
  const problem = h("div");

  async function onsubmit(event) {
    event.preventDefault();
    try {
      const key = input.value.trim();
      if (!/^[!-~]+$/.test(key)) throw new Error("A key is one word of ASCII, without its scope.");
      setKey(key);
      const { scope } = await checkAccess();
      if (!scope) throw new Error("The server does not know this key.");
      if (scope === "metrics") throw new Error("This key may only read /metrics.");
      onAccepted();
    } catch (error) {
      setKey(null);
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
