import { action, select } from "../kit/controls.js";
import { fill, h } from "../kit/dom.js";
import { empty, heading, load, loading, notice } from "../kit/panels.js";
import { BURST_ABOUT, sendBurst } from "../live/burst.js";
import { Feed } from "../live/feed.js";
import { timeline } from "../live/timeline.js";
import { whileReady, whileStored } from "../models/shown.js";
import { taskBadge } from "../models/task.js";
import { follow, isAdmin, modelNamed, state } from "../store.js";
import { bench } from "../try/bench.js";
import { chat } from "../try/chat.js";

/** The name and version of the last visit, which an address without a model leads back to. */
let last = {};

export function tryPage({ name, version }) {
  if (!name) return [heading("Try it"), firstModel()];
  last = { name, version };
  return [
    top(name),
    whileStored("try", { name, version }, () =>
      whileReady((signal) =>
        state.shown.offer.generates
          ? chat(signal)
          : [bench(signal), isAdmin() && burst(state.shown, signal)],
      ),
    ),
  ];
}

/** Goes on to a model as soon as there is one to try. */
function firstModel() {
  function choice() {
    const ready = state.models.filter((model) => model.state === "ready");
    const model = ready.find((each) => each.name === last.name) ?? ready[0];
    const isLoading = [...state.models, ...state.uploads].some((each) => each.state === "loading");
    return { name: model?.name, isLoading, isBare: !state.models.length };
  }
  return follow(choice, ({ name, isLoading, isBare }) => {
    if (name) {
      const isKept = name === last.name && modelNamed(name).versions.includes(Number(last.version));
      location.replace(isKept ? `#/try/${name}/${last.version}` : `#/try/${name}`);
      return loading();
    }
    if (isLoading) return h("div.card", loading("A model is loading, and will open here."));
    const link = h("a.button.primary", { href: "#/models" }, "Go to Models");
    const advice = isBare ? "Upload one first." : "Each is unloaded or has failed.";
    return h("div.card", empty("No model is ready", advice, link));
  });
}

function top(name) {
  const onchange = (event) => (location.hash = `#/try/${event.target.value}`);
  function standing() {
    const ready = state.models.filter((model) => model.state === "ready");
    const { version, offer } = state.shown ?? {};
    const names = [...new Set([...ready.map((model) => model.name), name])];
    return { names, version, offer: offer && { ...offer, costs: null } };
  }
  return follow(standing, ({ names, version, offer }) => {
    const options = names.map((each) => [each, each]);
    return heading(
      ["Try it", offer && taskBadge(offer)],
      null,
      select(options, name, { onchange, "aria-label": "Model" }),
      version && h("a.button", { href: `#/models/${name}/${version}` }, `Version ${version}`),
    );
  });
}

/** The button is below the timeline, so that is in view without scrolling it under the pointer. */
function burst(model, signal) {
  const [lanes, outcome] = [h("div"), h("p.muted", { role: "status" }, BURST_ABOUT)];
  load(lanes, async () => timeline(await new Feed(model.name, signal).start(), signal));
  const send = async () => fill(outcome, await sendBurst(model));
  const button = action("button.primary", "Send a burst", send);
  return [
    lanes,
    notice("advice", h("div", h("strong", "See both lanes at work"), outcome), button),
  ];
}
