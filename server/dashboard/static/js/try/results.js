// An answer's labels, boxes, embedding or tensors.

import { h } from "../kit/dom.js";
import { count, number, percent, shape } from "../kit/format.js";
import { meter, notice } from "../kit/panels.js";

const SHOWN_VALUES = 24;
const SHOWN_BOXES = 100;
const LISTED_BOXES = 8;

export function results({ results: [result] = [], outputs }, photo) {
  const { classes, detections, embedding, truncated } = result ?? {};
  const found = [
    truncated && notice("warning", "The text was cut to fit the model."),
    classes && scores(classes),
    detections && h("h3", `${count(detections.length, "object")} found`),
    detections && scores(detections.slice(0, LISTED_BOXES)),
    embedding && tensor("embedding", embedding),
    Object.entries(outputs ?? {}).map(([name, values]) => tensor(name, values)),
  ];
  return h("div.result", photo && picture(photo, detections), h("div.stack", found));
}

function scores(entries) {
  const areShares = entries.every(({ score }) => score >= 0 && score <= 1);
  const entry = ({ label, score }) =>
    h(
      "li.gauge",
      h("div.row.apart", h("span", label), h("strong", areShares ? percent(score) : number(score))),
      areShares && meter([score, "neutral"]),
    );
  return h("ol.scores", entries.map(entry));
}

function picture(bytes, detections = []) {
  const image = h("img", {
    src: URL.createObjectURL(new Blob([bytes])),
    alt: "The photo that was sent",
  });
  const node = h("div.picture", image);
  image.addEventListener("error", () => node.remove()); // the server reads more formats
  image.addEventListener("load", () => {
    const x = (pixels) => `${(100 * pixels) / image.naturalWidth}%`;
    const y = (pixels) => `${(100 * pixels) / image.naturalHeight}%`;
    for (const { label, box } of detections.slice(0, SHOWN_BOXES)) {
      const [left, top, right, bottom] = box;
      const style = { left: x(left), top: y(top), width: x(right - left), height: y(bottom - top) };
      node.append(h("div.box", { style }, h("span", label)));
    }
  });
  for (const type of ["load", "error"]) {
    image.addEventListener(type, () => URL.revokeObjectURL(image.src));
  }
  return node;
}

function tensor(name, values) {
  const sizes = [];
  for (let level = values; Array.isArray(level); level = level[0]) sizes.push(level.length);
  const flat = [values].flat(Infinity);
  const write = (value) =>
    typeof value === "number" && !Number.isInteger(value)
      ? Number(value.toPrecision(5))
      : JSON.stringify(value);
  const text = flat.slice(0, SHOWN_VALUES).map(write).join(", ");
  return h(
    "div.gauge",
    h("div.row.apart", h("code", name), h("span.muted", shape(sizes))),
    h("pre", text, flat.length > SHOWN_VALUES && ", …"),
  );
}
