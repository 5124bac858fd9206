// What a version costs in each lane, as the server measured it.

import { chart } from "../kit/chart.js";
import { segmented } from "../kit/controls.js";
import { h } from "../kit/dom.js";
import { backend, count, LANES, ms, NONE, number, sentence, shape } from "../kit/format.js";
import { card, facts, figure } from "../kit/panels.js";

const batchesOf = ({ lanes }) =>
  Object.entries(lanes.throughput.ms_by_batch).map(([rows, time]) => ({ rows: +rows, time }));

export function headline(model, { costs, takes_pictures, takes_text }) {
  const { latency } = model.lanes;
  const best = batchesOf(model).sort((a, b) => a.time / a.rows - b.time / b.rows)[0];
  const decodes = takes_pictures || takes_text;
  return h(
    "section.card.figures",
    { "aria-label": "Summary" },
    figure(
      "Tightest deadline on offer",
      ms(costs?.fastest_ms),
      decodes ? "when idle, plus decoding" : "when idle",
    ),
    figure("One row, latency lane", ms(latency.ms), `on ${backend(latency.backend)}`),
    figure(
      "Rows a second, throughput lane",
      number(best && (1000 * best.rows) / best.time),
      best ? `in batches of ${best.rows}` : NONE,
    ),
    figure(
      "Counts as tight",
      costs ? `< ${ms(costs.tight_below_ms)}` : NONE,
      "and asks for latency",
    ),
  );
}

export function costsCard(model) {
  const title = "Cost against batch size";
  const points = batchesOf(model);
  let isPerRow = true;
  const cost = (time, rows) => (isPerRow ? time / rows : time);
  const alone = model.lanes.latency.ms ?? NaN;
  const { node, show } = chart({
    title,
    format: ms,
    nothing: "Not timed: upload it with samples",
    series: [
      {
        label: LANES.throughput,
        tone: "throughput",
        kind: "line",
        of: (p) => cost(p.time, p.rows),
      },
      {
        label: `${LANES.latency}, one by one`,
        tone: "latency",
        kind: "line",
        of: (p) => cost(alone * p.rows, p.rows),
      },
    ],
  });
  node.classList.add("binned", "tall");
  const ticks = points.map((point) => point.rows);
  const whole = points.length === 1 && points[0];
  const draw = () => show({ points, whole, ticks, name: (point) => count(point?.rows, "row") });
  draw();
  const units = [
    [true, "Per row"],
    [false, "Per batch"],
  ];
  const tools = segmented("Cost", units, isPerRow, (value) => {
    isPerRow = value;
    draw();
  });
  return card(title, { about: "Measured when the version was loaded", tools }, node);
}

const anyLength = ({ max_tokens, padded_to }) =>
  `Any length up to ${max_tokens} tokens, ${padded_to ? `padded to ${padded_to.join(", ")}` : "packed"}`;

export function lanesCard({ lanes: { latency, throughput }, batching }) {
  const title = (mode) => h("h3.tag", { class: mode }, `${LANES[mode]} lane`);
  const engine = (lane) => ["Engine", `${backend(lane.backend)} on ${lane.device}`];
  const hasPlan = latency.nodes_on_device > 0;
  const shapes = latency.compiled_shapes.map((plan) => Object.values(plan).map(shape).join(", "));
  const lines = (texts) => texts?.length > 0 && texts.map((text) => h("div", text));
  return card(
    "How it runs",
    {},
    h(
      "div.stack",
      title("latency"),
      facts(
        engine(latency),
        ["Why", latency.reason],
        [
          "Nodes",
          hasPlan &&
            `${latency.nodes_on_device} on the device, ${latency.nodes_on_host} on the host`,
        ],
        ["On the host", lines(latency.host_reasons)],
        ["Compiled for", latency.max_tokens ? anyLength(latency) : lines(shapes)],
        ["Not packed", latency.unpacked_reason],
        ["Kernels", hasPlan && (latency.tuned ? "Tuned" : "Not tuned")],
      ),
      title("throughput"),
      facts(
        engine(throughput),
        ["Why", throughput.reason],
        ["Batching", `${batching.enabled ? "On" : "Off"}. ${sentence(batching.reason)}`],
        [
          "A shared batch",
          throughput.max_batch_tokens && `Up to ${throughput.max_batch_tokens} tokens`,
        ],
      ),
    ),
  );
}
