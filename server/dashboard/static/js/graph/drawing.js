// A graph's layers and edges as SVG.

import { svg } from "../kit/dom.js";
import { ms, shape } from "../kit/format.js";
import { HEIGHT, WIDTH } from "./layout.js";

const SHORT_NAMES = { BatchNormalization: "BN", LayerNormalization: "LayerNorm" };
const CONVERSIONS = ["QuantizeLinear", "DequantizeLinear"];

export const TONES = { device: "latency", host: "throughput", input: "faint", output: "faint" };

/** Its time, if that is its own and not a whole stage's. */
export const ownMs = (layer) => (layer.shares_ms_with ? undefined : layer.ms);

function mainNodes(layer) {
  const nodes = layer.nodes.filter(([op]) => !CONVERSIONS.includes(op));
  return nodes.length ? nodes : layer.nodes;
}

export const titleOf = (layer) =>
  mainNodes(layer)
    .map(([op]) => SHORT_NAMES[op] ?? op)
    .join(" + ");
export const nameOf = (layer) => mainNodes(layer)[0][1];

export const clip = (text, most) => (text.length > most ? `${text.slice(0, most - 1)}…` : text);

/** An element for each layer, and one for the edges that leave each. */
export function draw(layers, { centres, paths }) {
  const slowest = Math.max(...layers.map((layer) => ownMs(layer) ?? 0)) || 1;
  const boxes = layers.map((layer, index) => {
    const { x, y } = centres[index];
    const time = ownMs(layer);
    const isPort = TONES[layer.place] === "faint";
    const box = { width: WIDTH, height: HEIGHT, rx: isPort ? HEIGHT / 2 : 7 };
    const title = isPort ? nameOf(layer) : titleOf(layer);
    const label = time > 0 ? ms(time) : time === 0 && layer.kernels && "overlaps";
    const left = isPort ? 20 : 10;
    return svg(
      "g.layer",
      {
        class: TONES[layer.place],
        transform: `translate(${x - WIDTH / 2} ${y - HEIGHT / 2})`,
        "data-layer": index,
      },
      svg("title", `${titleOf(layer)}: ${nameOf(layer)}`),
      svg("rect.back", box),
      svg("rect.heat", { ...box, "fill-opacity": 0.08 + 0.45 * ((time ?? 0) / slowest) }),
      svg("text.name", { x: left, y: 19 }, clip(title, isPort ? 19 : 23)),
      svg("text", { x: left, y: 36 }, clip(layer.shape ? shape(layer.shape) : "", 19)),
      label && svg("text", { x: WIDTH - 8, y: 36, "text-anchor": "end" }, label),
    );
  });
  return { boxes, edges: paths.map((d) => svg("path.edge", { d })) };
}
