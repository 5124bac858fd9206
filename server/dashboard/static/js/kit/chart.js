// A chart of bars and lines. Its legend gives the values under the pointer or the arrow keys.

import { h, svg, update } from "./dom.js";

const FEW = 12; // so few points get a dot each

/**
 * A series has a `label`, a `tone`, a `kind` (bar, line or dashed) and `of(point)`, its value.
 * Bars are stacked. `limit` draws a labelled line across. `isLog` suits lines only.
 */
export function chart({ title, series, format, limit, isLog, nothing }) {
  const marks = svg("svg", { viewBox: "0 0 100 100", preserveAspectRatio: "none" });
  const [grid, axis, legend] = [h("div.grid"), h("div.axis"), h("div.legend")];
  const cursor = h("i.cursor", { hidden: true });
  const plot = h(
    "div.plot",
    { tabindex: 0, role: "img", "aria-label": title },
    grid,
    marks,
    cursor,
  );
  legend.classList.toggle("paired", series.length === 4);
  let data = { points: [] };
  let pointed = null;

  function point(index) {
    pointed = index === null ? null : Math.max(0, Math.min(data.points.length - 1, index));
    cursor.hidden = pointed === null;
    const width = 100 / data.points.length;
    Object.assign(cursor.style, { left: `${pointed * width}%`, width: `${width}%` });
    const shown = pointed === null ? data.whole : data.points[pointed];
    update(
      axis,
      (pointed === null ? data.ticks : [data.name(shown)]).map((t) => h("span", t)),
    );
    update(
      legend,
      series.map(({ label, tone, kind, of }) =>
        h(`span.tag.${kind}`, { class: tone }, label, shown && h("b", format(of(shown)))),
      ),
    );
  }

  plot.addEventListener("pointermove", (event) => {
    const box = plot.getBoundingClientRect();
    point(Math.floor(((event.clientX - box.left) / box.width) * data.points.length));
  });
  plot.addEventListener("keydown", (event) => {
    const step = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
    if (step) point((pointed ?? data.points.length) + step);
  });
  for (const type of ["pointerleave", "blur"]) plot.addEventListener(type, () => point(null));

  /** `whole` sums the points up, `ticks` label the axis, and `name(point)` labels one point. */
  function show(next) {
    data = next;
    const layers = stack(series, data.points);
    const values = layers.flatMap((layer) => layer.tops).filter((value) => value > 0);
    const scale = (isLog ? logScale : linearScale)(values, limit?.value);
    const rule = (selector, value, text) =>
      h(selector, { style: { top: `${scale.y(value)}%` } }, h("span", text));
    update(
      marks,
      layers.map((layer) => draw(layer, scale.y)),
    );
    update(
      grid,
      scale.ticks.map((value) => rule("div.rule", value, values.length ? format(value) : "")),
      values.length ? limit && rule("div.rule.limit", limit.value, limit.label) : h("p", nothing),
    );
    point(pointed);
  }

  return { node: h("div.chart", plot, axis, legend), show };
}

function stack(series, points) {
  let floor = points.map(() => 0);
  return series.map(({ tone, kind, of }) => {
    if (kind !== "bar") return { tone, kind, tops: points.map(of) };
    const bottoms = floor;
    floor = points.map((point, i) => bottoms[i] + (of(point) || 0));
    return { tone, kind, bottoms, tops: floor };
  });
}

function draw({ tone, kind, bottoms, tops }, y) {
  const width = 100 / tops.length;
  const pieces = tops.map((top, i) => {
    if (kind === "bar") {
      const box = `V${y(top)}h${0.76 * width}V${y(bottoms[i])}z`;
      return top > bottoms[i] ? `M${(i + 0.12) * width} ${y(bottoms[i])}${box}` : "";
    }
    if (!Number.isFinite(top)) return "";
    const place = `${(i + 0.5) * width} ${y(top)}`;
    return Number.isFinite(tops[i - 1]) ? `L${place}` : `M${place}h.01`; // a lone value is a dot
  });
  const path = (selector, parts) => svg(selector, { class: tone, d: parts.join("") });
  const dots = () => pieces.map((piece) => piece && `M${piece.slice(1)}h0`);
  return [
    path(`path.${kind}`, pieces),
    kind === "line" && tops.length <= FEW && path("path.line.dots", dots()),
  ];
}

function linearScale(values, limit = 0) {
  const most = Math.max(limit, ...values) || 1;
  const power = 10 ** Math.floor(Math.log10(most));
  const top = power * [1, 1.5, 2, 3, 4, 6, 8, 10].find((step) => step * power >= most);
  return { ticks: [0, top / 2, top], y: (value) => 100 - (100 * value) / top };
}

function logScale(values) {
  const powers = values.length ? values.map(Math.log10) : [0, 2];
  const low = Math.floor(Math.min(...powers));
  const high = Math.max(low + 1, Math.ceil(Math.max(...powers)));
  return {
    ticks: Array.from({ length: high - low + 1 }, (_, i) => 10 ** (low + i)),
    y: (value) => (100 * (high - Math.log10(value))) / (high - low),
  };
}
