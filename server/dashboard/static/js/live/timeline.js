// The last seconds of each lane. It holds still under the pointer, so that a run can be clicked.

import { segmented } from "../kit/controls.js";
import { fill, h, update } from "../kit/dom.js";
import { clock, workerName } from "../kit/format.js";
import { card } from "../kit/panels.js";
import { layOut, paint, ROW } from "./timeline_marks.js";
import { describeSpan, explain } from "./why.js";

const WINDOWS = [2, 5, 15].map((seconds) => [seconds * 1000, `${seconds} s`]);
const REACH_PX = 12;

export function timeline(feed, signal, ...tools) {
  const label = "Timeline of runs. Arrow keys choose one, and Enter explains it.";
  const canvas = h("canvas", { tabindex: 0, role: "application", "aria-label": label });
  const [names, axis, caption] = [h("div.names"), h("div.axis"), h("p.caption")];
  const end = h("span");
  let endLabel;
  let windowMs = matchMedia("(max-width: 700px)").matches ? 2000 : 5000;
  let [state, marks, chosen, isHeld] = [feed.state, [], null, false];

  function draw() {
    const rows = rowsOf(state);
    const lastMs = Math.max(
      state.cases.at(-1)?.ended_ms ?? 0,
      ...state.spans.slice(-rows.length).map((span) => span.ended_ms),
    );
    // When traffic stops, what came last stays in view.
    const isIdle = lastMs > 0 && state.now_ms - lastMs > windowMs / 4;
    const endMs = isIdle ? lastMs + windowMs / 50 : state.now_ms;
    canvas.style.height = `${rows.length * ROW}px`;
    marks = layOut(state, rows, endMs - windowMs, windowMs, canvas.clientWidth);
    update(
      names,
      rows.map((row) => h("div", h("span.tag", { class: row.tone }, row.name), row.place)),
    );
    const ago = (share) => h("span", `−${(windowMs * share) / 1000} s`);
    const shares = canvas.clientWidth < 400 ? [1, 0.5] : [1, 0.8, 0.6, 0.4, 0.2];
    fill(axis, shares.map(ago), end);
    endLabel = isIdle && clock(endMs);
    markEnd();
    choose(null);
  }

  /** The right edge is "now" only while the timeline moves. */
  function markEnd() {
    const still = feed.problem ? "offline" : feed.isPaused ? "paused" : isHeld && "held";
    update(end, still ? `${endLabel || clock(state.now_ms)}, ${still}` : endLabel || "now");
  }

  function choose(mark) {
    chosen = mark;
    paint(canvas, marks, chosen);
    canvas.style.cursor = mark ? "pointer" : "";
    caption.ariaLive = mark ? "polite" : null;
    if (mark?.span) update(caption, describeSpan(mark.span));
    else if (mark) update(caption, `${mark.cases[0].model} · ${mark.cases[0].error.code}`);
    else
      update(caption, marks.length ? "Click a run to see why it went there." : "Nothing has run.");
  }

  function markAt({ offsetX: x, offsetY: y }) {
    const away = (mark) => Math.max(0, mark.x - x, x - mark.x - mark.width);
    const near = marks.filter((mark) => mark.row === Math.floor(y / ROW) && away(mark) < REACH_PX);
    return near.sort((a, b) => away(a) - away(b))[0] ?? null;
  }

  const open = (mark) => mark && explain(mark.cases, mark.span, mark.isStep);
  canvas.addEventListener("pointermove", (event) => {
    // Scrolling brings the canvas under a pointer that lies still, and that is no wish to click.
    isHeld ||= Boolean(event.movementX || event.movementY);
    const mark = markAt(event);
    if (mark !== chosen) choose(mark);
  });
  canvas.addEventListener("click", (event) => open(markAt(event)));
  canvas.addEventListener("keydown", (event) => {
    const step = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
    if (event.key === "Enter") open(chosen);
    else if (step) choose(chosen ? (marks[marks.indexOf(chosen) + step] ?? chosen) : marks.at(-1));
    else return;
    isHeld = true;
    event.preventDefault();
  });
  for (const type of ["pointerleave", "blur"])
    canvas.addEventListener(type, () => (isHeld = false));

  feed.watch((next) => {
    if (isHeld) return markEnd();
    state = next;
    draw();
  });
  const resizes = new ResizeObserver(draw);
  resizes.observe(canvas);
  signal.addEventListener("abort", () => resizes.disconnect());
  addEventListener("themechange", draw, { signal });

  const zoom = segmented("Seconds shown", WINDOWS, windowMs, (value) => {
    windowMs = value;
    draw();
  });
  const legend = h("div.legend", h("span.tag.paused", "Preempted"), h("span.tag.warning", "Late"));
  return card(
    "Lanes",
    { about: "Each block is a run. A number is the requests in its batch.", tools: [tools, zoom] },
    h("div.timeline", names, canvas, axis),
    h("div.row.apart", caption, legend),
  );
}

function rowsOf({ hardware }) {
  const rows = hardware.flatMap(({ name, kind, workers }, device) =>
    workers.map((worker) => {
      const place =
        hardware.length > 1 && h("small", { title: name }, kind === "overlay" ? "Overlay" : name);
      const { id, mode, generates } = worker;
      return { worker: id, device, name: workerName(worker), tone: mode, place, generates };
    }),
  );
  return [...rows, { name: "Not served", tone: "bad" }];
}
