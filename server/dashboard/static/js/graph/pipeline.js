// A pipeline's steps as a drawing, and as a table of how one request went through them.

import { h, svg } from "../kit/dom.js";
import { count, LANES, ms, NONE, number } from "../kit/format.js";
import { card, laneTag, table } from "../kit/panels.js";
import { follow, state } from "../store.js";
import { clip } from "./drawing.js";
import { HEIGHT, layOut, WIDTH } from "./layout.js";

const ASPECT = 2;

export function stepsCard() {
  const about =
    "The usual lane and run time of each step in the latest requests. Before any, its time for one row.";
  const steps = () => state.shown.steps;
  return card(
    "Steps",
    { about },
    follow(steps, (all) => all.length > 0 && h("div.pipeline", drawing(all), stepsTable(all))),
  );
}

/** The lane that most of its recent runs took, and their time. Without any, its quickest. */
function usual({ recent, ms_by_lane: profiled }) {
  const [lane] = Object.entries(recent?.lanes ?? {}).sort((a, b) => b[1] - a[1])[0] ?? [];
  return { lane, time: lane ? recent.run_ms : Math.min(...Object.values(profiled)) };
}

function drawing(steps) {
  const names = steps.map((step) => step.name);
  const sourcesOf = ({ after }) => (after.length ? after.map((n) => names.indexOf(n) + 1) : [0]);
  const nodes = [{}, ...steps.map((step) => ({ sources: sourcesOf(step) }))];
  const { centres, paths, width, height } = layOut(nodes, ASPECT);
  const slowest = Math.max(...steps.map((step) => usual(step).time).filter(Number.isFinite));
  function box(index, tone, heat, rx, ...texts) {
    const [{ x, y }, size] = [centres[index], { width: WIDTH, height: HEIGHT, rx }];
    return svg(
      "g.layer",
      { class: tone, transform: `translate(${x - WIDTH / 2} ${y - HEIGHT / 2})` },
      svg("rect.back", size),
      svg("rect.heat", { ...size, "fill-opacity": 0.08 + 0.35 * heat }),
      texts,
    );
  }
  const right = { x: WIDTH - 8, "text-anchor": "end" };
  const boxes = steps.map((step, index) => {
    const { lane, time } = usual(step);
    return box(
      index + 1,
      lane ?? "neutral",
      Number.isFinite(time) ? time / slowest || 0 : 0,
      7,
      svg("title", `${step.name}: ${step.model}, version ${step.version}`),
      svg("text.name", { x: 10, y: 19 }, clip(step.name, 14)),
      svg("text", { ...right, y: 19 }, ms(time)),
      svg("text", { x: 10, y: 36 }, clip(`${step.each ? "each · " : ""}${step.model}`, 17)),
      svg("text", { ...right, y: 36 }, LANES[lane]),
    );
  });
  const request = svg("text.name", { x: WIDTH / 2, y: 27, "text-anchor": "middle" }, "request");
  return h(
    "div.scrolls",
    svg(
      "svg",
      { width, height, role: "img", "aria-label": "The steps, each below those that it waits for" },
      paths.map((d) => svg("path.edge", { d })),
      box(0, "faint", 0, HEIGHT / 2, request),
      boxes,
    ),
  );
}

const modelLink = ({ model, version }) =>
  h("a", { href: `#/models/${model}/${version}` }, `${model}, version ${version}`);

function stepsTable(steps) {
  function row(step) {
    const { lane, time } = usual(step);
    const runs = step.each ? `For each detection of ${step.each}` : step.after.join(", ");
    const rows = step.recent ? number(step.recent.rows) : NONE;
    return [h("code", step.name), modelLink(step), runs || NONE, lane ? laneTag(lane) : NONE, rows, ms(time)];
  }
  return table(["Step", "Model", "After.wide", "Lane", "Rows.number.wide", "Run.number"], steps.map(row));
}

/** From an answer's `served.steps`. */
export function servedSteps(steps) {
  const row = (step) => [
    h("code", step.name),
    step.mode ? laneTag(step.mode) : "No crops",
    count(step.rows, "row"),
    ms(step.queue_ms),
    ms(step.run_ms),
  ];
  return table(["Step", "Lane", "Size.number.wide", "Waiting.number", "Running.number"], steps.map(row));
}
