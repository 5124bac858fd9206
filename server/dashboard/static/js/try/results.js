// An answer as a person would look at it: labels, boxes, entities, a ranking, or else tensors.

import { servedSteps } from "../graph/pipeline.js";
import { h } from "../kit/dom.js";
import { count, number, percent, shape } from "../kit/format.js";
import { badge, meter, notice } from "../kit/panels.js";
import { nameOf, picture } from "./picture.js";

const SHOWN_VALUES = 24;
const LISTED = 8;
const ENTITY_TONES = ["throughput", "latency", "warning", "bad", "good", "neutral"];

export const cutBadge = () => badge("cut to fit", "warning");

/** Of the answer's first result, beside the `photo` or the `text` that it is for. */
export function results(answer, { photo, text } = {}) {
  const { results: [result] = [], outputs, truncated: cut, served } = answer;
  const { classes, detections, entities, embedding, truncated = cut?.[0] } = result ?? {};
  const found = [
    truncated && notice("warning", "The text was cut to fit the model."),
    classes && scores(classes),
    detections && h("h3", `${count(detections.length, "object")} found`),
    detections && scores(detections.slice(0, LISTED).map(named)),
    entities && h("h3", `${count(entities.length, "entity", "entities")} found`),
    entities && (text ? marked(text, entities) : scores(entities.slice(0, LISTED))),
    embedding && tensor("embedding", embedding),
    Object.entries(outputs ?? {}).map(([name, values]) => tensor(name, values)),
    served?.steps && servedSteps(served.steps),
  ];
  return h("div.result", photo && picture(photo, detections), h("div.stack", found));
}

/** A detection with its crop's best class, and that class's score. */
function named(found) {
  const [best] = found.classes ?? [];
  return best ? { label: `${found.label}: ${nameOf(found)}`, score: best.score } : found;
}

export function ranking(ranked, passages) {
  const entry = ({ index, relevance_score: score, truncated }, place) => ({
    label: h("span.named", h("b", place + 1), passages[index], truncated && cutBadge()),
    score,
  });
  return [h("h3", "Most relevant first"), scores(ranked.map(entry))];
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

function marked(text, entities) {
  const letters = [...text]; // the offsets count code points, and a string's own indices do not
  const labels = [...new Set(entities.map((entity) => entity.label))];
  const parts = [];
  let done = 0;
  for (const { label, score, start, end } of entities) {
    const tone = ENTITY_TONES[labels.indexOf(label) % ENTITY_TONES.length];
    // Two tokens can share a letter, and it is shown once.
    const words = letters.slice(Math.max(done, start), end).join("");
    parts.push(
      letters.slice(done, start).join(""),
      h("mark", { class: tone }, h("span", words), h("small", `${label} ${percent(score)}`)),
    );
    done = Math.max(done, end);
  }
  return h("p.marked", parts, letters.slice(done).join(""));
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
