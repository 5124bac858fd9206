import { access, get } from "../kit/api.js";
import { fill, h, refill } from "../kit/dom.js";
import { backend, count, LANES, ms, number } from "../kit/format.js";
import { badge, empty, heading, load, stateBadge } from "../kit/panels.js";
import { precisionsOf } from "../models/quantize.js";
import { uploader } from "../models/upload.js";
import { versions } from "../models/versions.js";

const FILTER_FROM = 8;
const WHILE_LOADING_MS = 1000;

export async function modelsPage({ signal }) {
  const list = h("div.stack");
  const label = "Filter by name";
  const filter = h("input", { type: "search", placeholder: label, "aria-label": label });
  const opened = new Map(); // the versions panel of each model that shows it
  let [models, timer] = [[], null];

  async function refresh() {
    ({ models } = await get("models", { signal }));
    for (const name of opened.keys()) {
      if (!models.some((model) => model.name === name)) opened.delete(name);
    }
    draw();
    clearTimeout(timer);
    if (models.some((model) => model.state === "loading")) {
      timer = setTimeout(quietly, WHILE_LOADING_MS);
    }
  }
  const quietly = () => refresh().catch(() => {}); // the list stays as it was

  function toggle(name) {
    if (!opened.delete(name)) {
      const panel = h("div.opened");
      opened.set(name, panel);
      load(panel, () => versions(name, signal, quietly));
    }
    draw();
  }

  function draw() {
    filter.hidden = models.length < FILTER_FROM && !filter.value;
    const wanted = filter.value.trim().toLowerCase();
    const shown = models.filter((model) => model.name.toLowerCase().includes(wanted));
    if (shown.length)
      refill(
        list,
        shown.map((model) => entry(model, opened.get(model.name), toggle)),
      );
    else if (wanted) fill(list, h("div.card", empty("No model has such a name", "")));
    else fill(list, h("div.card", empty("No models yet", "An uploaded model is listed here.")));
  }

  filter.addEventListener("input", draw);
  await refresh();
  const limit = access.read_only ? "This server is read-only." : "Changes need an admin key.";
  function onUploaded(name) {
    opened.delete(name);
    quietly();
  }
  return [
    heading("Models", !access.mayChange && limit, filter),
    access.mayChange && uploader(onUploaded),
    list,
  ];
}

function entry(model, panel, toggle) {
  const { name, lanes } = model;
  const lane = (mode, ...text) =>
    h("div.lane", h("span.tag", { class: mode }, LANES[mode]), h("span", text));
  const rates = Object.entries(lanes?.throughput.ms_by_batch ?? {}).map(([n, t]) => (1000 * n) / t);
  const variants = precisionsOf(model).slice(1);
  const button = {
    "aria-expanded": String(Boolean(panel)),
    "data-key": `versions ${name}`,
    onclick: () => toggle(name),
  };
  return h(
    "section.card.entry",
    { "aria-label": name },
    h(
      "div.summary",
      h(
        "div",
        h(
          "div.row",
          h("h2", h("a", { href: `#/models/${name}`, "data-key": name }, name)),
          stateBadge(model),
          variants.map(([, label]) => badge(label)),
        ),
        h(
          "p.muted",
          `Version ${model.version} · ${count(model.versions.length, "version")} stored`,
        ),
      ),
      lanes
        ? [
            lane("latency", `${ms(lanes.latency.ms)} on ${backend(lanes.latency.backend)}`),
            lane("throughput", rates.length ? `${number(Math.max(...rates))} rows/s` : "Not timed"),
          ]
        : h("p.muted.why", model.reason ?? model.progress),
      h(
        "div.row.end",
        model.state === "ready" && h("a.button", { href: `#/try/${name}` }, "Try it"),
        h("button.disclosure", button, "Versions"),
      ),
    ),
    panel,
  );
}
