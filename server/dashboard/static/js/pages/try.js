import { access, get, modelPath, ownPath } from "../kit/api.js";
import { action, segmented, select } from "../kit/controls.js";
import { fill, h } from "../kit/dom.js";
import { LANES } from "../kit/format.js";
import { card, empty, heading, load, notice } from "../kit/panels.js";
import { BURST_ABOUT, sendBurst } from "../live/burst.js";
import { Feed } from "../live/feed.js";
import { timeline } from "../live/timeline.js";
import { explanation } from "../live/why.js";
import { sendCall } from "../models/call.js";
import { precisionsOf } from "../models/quantize.js";
import { taskBadge } from "../models/task.js";
import { deadlineSlider } from "../try/deadline.js";
import { inputPicker } from "../try/kinds.js";

export async function tryPage({ name, version, signal }) {
  const { models } = await get("models", { signal });
  const ready = models.filter((model) => model.state === "ready").map((model) => model.name);
  if (!name && !ready.length) {
    const link = h("a.button.primary", { href: "#/models" }, "Go to Models");
    return [
      heading("Try it"),
      h("div.card", empty("No model is ready", "Upload one first.", link)),
    ];
  }
  const model = await get(modelPath(name || ready[0], version), { signal });
  const offer = await get(ownPath(model, "offer"), { signal });

  const names = [...new Set([...ready, model.name])].map((each) => [each, each]);
  const onchange = (event) => (location.hash = `#/try/${event.target.value}`);
  return [
    heading(
      ["Try it", taskBadge(offer)],
      null,
      select(names, model.name, { onchange, "aria-label": "Model" }),
      h(
        "a.button",
        { href: `#/models/${model.name}/${model.version}` },
        `Version ${model.version}`,
      ),
    ),
    bench(model, offer, signal),
    access.isAdmin && burst(model, signal),
  ];
}

function bench(model, offer, signal) {
  const answer = h("div.stack.answer", { "aria-live": "polite" });
  fill(answer, empty("Nothing sent yet", "The answer, its lane and its times will show here."));
  const terms = { mode: "auto", precision: "" };
  let latest = 0;

  async function predict() {
    const attempt = input.attempt();
    if (!attempt) return fill(answer, notice("warning", "There is nothing to send yet."));
    const turn = ++latest;
    const query = { ...terms, deadline_ms: deadline.value() };
    answer.ariaBusy = "true";
    let shown;
    try {
      const found = await sendCall({ ...attempt.call, query: { ...attempt.call.query, ...query } }, signal);
      // The costs on offer are for one shape, in the model's own precision.
      const isFixed = model.inputs.every((tensor) => tensor.shape.lastIndexOf(-1) < 1);
      const isTimed = isFixed && !terms.precision && found.served.batch_size === 1;
      const why = explanation({ served: found.served, costs: isTimed ? offer.costs : null });
      shown = [attempt.show(found), h("hr"), why];
    } catch (error) {
      shown = explanation({ error: error.facts ?? { error: error.message } });
    }
    if (turn !== latest) return;
    answer.ariaBusy = null;
    fill(answer, shown);
  }

  async function sendAndShow() {
    await predict();
    answer.scrollIntoView({ block: "nearest" }); // on a phone it is below the form
  }
  const again = () => latest > 0 && predict();
  const input = inputPicker(model, offer, {}, sendAndShow);
  const deadline = deadlineSlider(offer, again);
  const choice = (title, key, options) => {
    function onChange(value) {
      terms[key] = value;
      again();
    }
    return h("div.field", h("span", title), segmented(title, options, terms[key], onChange));
  };
  const precisions = precisionsOf(model);
  function onsubmit(event) {
    event.preventDefault();
    sendAndShow();
  }
  const form = h(
    "form.stack",
    { onsubmit },
    input.node,
    deadline.node,
    h(
      "div.row.apart.last-line",
      choice("Lane", "mode", [["auto", "Auto"], ...Object.entries(LANES)]),
      precisions.length > 1 && choice("Precision", "precision", [...precisions, ["auto", "Auto"]]),
      h("button.primary", "Send"),
    ),
  );
  return h("div.columns", card("Request", {}, form), card("Answer", {}, answer));
}

function burst(model, signal) {
  const [lanes, outcome] = [h("div"), h("p.muted", { role: "status" }, BURST_ABOUT)];
  load(lanes, async () => timeline(await new Feed(model.name, signal).start(), signal));
  const button = action("button.primary", "Send a burst", async () => {
    lanes.scrollIntoView({ block: "nearest" });
    fill(outcome, await sendBurst(model));
  });
  return [
    notice("advice", h("div", h("strong", "See both lanes at work"), outcome), button),
    lanes,
  ];
}
