import { h, refill } from "../kit/dom.js";
import { backend, count, LANES, ms, number, percent } from "../kit/format.js";
import { badge, empty, heading, stateBadge } from "../kit/panels.js";
import { precisionsOf } from "../models/quantize.js";
import { taskBadge } from "../models/task.js";
import { uploader } from "../models/upload.js";
import { uploadReports } from "../models/uploads.js";
import { versions } from "../models/versions.js";
import { follow, mayChange, modelNamed, redraw, state, watch } from "../store.js";

const FILTER_FROM = 8;

export function modelsPage() {
  const label = "Filter by name";
  const attributes = { type: "search", placeholder: label, "aria-label": label, oninput: redraw };
  const [filter, list] = [h("input", attributes), h("div.stack")];
  let entries = new Map();

  function select() {
    const wanted = filter.value.trim().toLowerCase();
    const names = state.models.map((model) => model.name);
    const isHidden = names.length < FILTER_FROM && !filter.value;
    return [names.filter((name) => name.toLowerCase().includes(wanted)), isHidden, Boolean(wanted)];
  }
  watch(list, select, ([names, isHidden, isFiltered]) => {
    filter.hidden = isHidden;
    // An entry that stays is kept, and with it whether it is open.
    entries = new Map(names.map((name) => [name, entries.get(name) ?? entry(name)]));
    const none = isFiltered
      ? empty("No model has such a name", "")
      : empty("No models yet", "An uploaded model is listed here.");
    refill(list, names.length ? [...entries.values()] : h("div.card", none));
  });

  const limit = state.access.read_only ? "This server is read-only." : "Changes need an admin key.";
  return [
    heading("Models", !mayChange() && limit, filter),
    mayChange() && [uploadReports(), uploader()],
    list,
  ];
}

function entry(name) {
  let isOpen = false;
  function toggle() {
    isOpen = !isOpen;
    redraw();
  }
  // Its costs drift with every request, and the list does not show them.
  const described = () => {
    const model = modelNamed(name);
    const steps = model.steps?.map((step) => step.model);
    return [{ ...model, steps, offer: model.offer && { ...model.offer, costs: null } }, isOpen];
  };
  return h(
    "section.card.entry",
    { "aria-label": name, "data-key": name },
    follow(described, ([model]) => summary(model, isOpen, toggle)),
    follow(
      () => isOpen,
      () => isOpen && h("div.opened", versions(name)),
    ),
  );
}

const stepsOf = ({ steps }) => steps?.length > 0 && `Runs ${[...new Set(steps)].join(", ")}`;

function summary(model, isOpen, toggle) {
  const { name, lanes, traffic } = model;
  const lane = (mode, ...text) =>
    h("div.lane", h("span.tag", { class: mode }, LANES[mode]), h("span", text));
  const rates = Object.entries(lanes?.throughput.ms_by_batch ?? {}).map(([n, t]) => (1000 * n) / t);
  const variants = precisionsOf(model).slice(1);
  const share = traffic === 1 ? "" : ` takes ${traffic ? percent(traffic) : "none"} of the traffic`;
  return h(
    "div.summary",
    h(
      "div",
      h(
        "div.row",
        h("h2", h("a", { href: `#/models/${name}` }, name)),
        stateBadge(model),
        taskBadge(model.offer ?? model),
        variants.map(([, label]) => badge(label)),
      ),
      h(
        "p.muted",
        `Version ${model.version}${share} · ${count(model.versions.length, "version")} stored`,
      ),
    ),
    lanes
      ? [
          lane("latency", `${ms(lanes.latency.ms)} on ${backend(lanes.latency.backend)}`),
          lane("throughput", rates.length ? `${number(Math.max(...rates))} rows/s` : "Not timed"),
        ]
      : h("p.muted.why", model.reason ?? model.progress ?? stepsOf(model)),
    h(
      "div.row.end",
      model.state === "ready" && h("a.button", { href: `#/try/${name}` }, "Try it"),
      h("button.disclosure", { "aria-expanded": String(isOpen), onclick: toggle }, "Versions"),
    ),
  );
}
