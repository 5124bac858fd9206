// The Overview's figures and charts. Each function gives a node, and a way to update it.

import { chart } from "../kit/chart.js";
import { h, update } from "../kit/dom.js";
import { bytes, clock, LANES, ms, number, percent, sum, workerName } from "../kit/format.js";
import { card, figure, meter } from "../kit/panels.js";
import { lastSeconds } from "./period.js";

const RECENT_S = 5;

const eachLane = (make) => Object.entries(LANES).flatMap(([mode, label]) => make(mode, label));
const bars = (of) =>
  eachLane((mode, label) => ({ label, tone: mode, kind: "bar", of: (point) => of(point, mode) }));
const percentiles = (field) =>
  eachLane((mode, label) => [
    {
      label: `${label} p50`,
      tone: mode,
      kind: "dashed",
      of: (p) => p.percentile(field, 0.5, mode),
    },
    { label: `${label} p99`, tone: mode, kind: "line", of: (p) => p.percentile(field, 0.99, mode) },
  ]);

export function headline() {
  const node = h("section.card.figures", { "aria-label": "Summary" });
  function show({ state, whole }) {
    const recent = lastSeconds(state, RECENT_S);
    const { accepted, missed, refused } = whole;
    const all = whole.answers() + whole.errors();
    const used = (share) => whole.percentile("deadline_used", share);
    const onTime = 1 - missed / accepted;
    update(
      node,
      figure(
        "On time",
        percent(onTime),
        `${number(missed)} missed of ${number(accepted)} accepted`,
        accepted > 0 && (onTime >= 0.99 ? "good" : onTime >= 0.9 ? "warning" : "bad"),
      ),
      figure(
        "Requests a second",
        number((recent.answers() + recent.errors()) / recent.length),
        `over the last ${RECENT_S} s`,
      ),
      figure("Refused", percent(refused / all), `${number(refused)} of ${number(all)} requests`),
      figure("Deadline used, p99", percent(used(0.99)), `p50 ${percent(used(0.5))}`),
      figure("Waiting now", number(state.waiting), "for any model"),
    );
  }
  return { node, show };
}

function overTime(title, about, options) {
  const { node, show } = chart({ title, nothing: "No requests", ...options });
  const name = (period) => clock(period.endedMs) + (period.length ? "" : ", not recorded");
  return {
    node: card(title, { about }, node),
    show: ({ points, whole, ticks }) => show({ points, whole, ticks, name }),
  };
}

export const rates = () =>
  overTime("Requests a second", "By lane. The legend has the period's mean", {
    format: number,
    series: [
      ...bars((period, mode) => period.answers(mode) / period.length),
      { label: "Refused", tone: "bad", kind: "bar", of: (p) => p.refused / p.length },
    ],
  });

export const deadlines = () =>
  overTime("Deadline used", "Each answer's time over its own deadline", {
    format: percent,
    series: percentiles("deadline_used"),
    limit: { value: 1, label: "deadline" },
    nothing: "No requests with a deadline",
  });

export const times = () =>
  overTime("Answer time", "From the first byte to the answer", {
    format: ms,
    series: percentiles("total_ms"),
    isLog: true,
  });

export const queues = () =>
  overTime("Queue depth", "Requests waiting, on average", {
    format: number,
    series: bars((period, mode) => period.queueDepth(mode)),
  });

export function batchSizes() {
  const title = "Batch sizes";
  const ticks = ["1", "2", "3–4", "5–8", "9–16", "17–32", "33+"];
  const series = bars((bin, mode) => bin[mode]);
  const { node, show } = chart({ title, series, format: number, nothing: "No requests" });
  node.classList.add("binned");
  function showPeriod({ whole }) {
    const points = ticks.map((rows) => ({ rows, latency: 0, throughput: 0 }));
    for (const mode of Object.keys(LANES)) {
      for (const [rows, requests] of whole.counts("batch_sizes", mode)) {
        points[Math.min(ticks.length - 1, Math.ceil(Math.log2(rows || 1)))][mode] += requests;
      }
    }
    const totals = { latency: whole.answers("latency"), throughput: whole.answers("throughput") };
    show({ points, whole: totals, ticks, name: (bin) => `Batches of ${bin.rows}` });
  }
  const about = "Requests, by the rows in the batch that they ran in";
  return { node: card(title, { about }, node), show: showPeriod };
}

export function devices() {
  const list = h("div.stack");
  const gauge = (label, value, ...rest) =>
    h("div.gauge", h("div.row.apart", h("span.muted", label), h("strong", value)), rest);
  function device({ name, kind, workers, memory }, recent) {
    const loads = workers.map((worker) => [recent.load(worker.id) || 0, worker.mode, worker]);
    const tag = ([load, mode, worker]) =>
      h("span.tag", { class: mode }, workerName(worker), h("b", percent(load)));
    const total = Math.min(1, sum(loads.map(([load]) => load)));
    return h(
      "div.stack",
      h("div.row.apart", h("h3", name), h("span.badge", kind.toUpperCase())),
      gauge("Busy", percent(total), meter(...loads), h("div.legend", loads.map(tag))),
      memory
        ? gauge(
            "Memory",
            `${bytes(memory.used_bytes)} of ${bytes(memory.total_bytes)}`,
            meter([memory.used_bytes / memory.total_bytes, "neutral"]),
          )
        : gauge("Memory", "not reported"),
    );
  }
  function show({ state }) {
    const recent = lastSeconds(state, RECENT_S);
    update(
      list,
      state.hardware.map((hardware) => device(hardware, recent)),
    );
  }
  return {
    node: card("Devices", { about: `All models, over the last ${RECENT_S} s` }, list),
    show,
  };
}
