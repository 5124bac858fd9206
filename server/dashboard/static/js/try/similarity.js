// How alike a few texts or pictures are, by their embeddings.

import { h } from "../kit/dom.js";
import { NONE, sum } from "../kit/format.js";
import { cutBadge } from "./results.js";

const MOST_SHOWN = 12;

const dot = (a, b) => sum(a.map((value, i) => value * b[i]));
const cosine = (a, b) => dot(a, b) / Math.sqrt(dot(a, a) * dot(b, b));

/** `names` are what stands for each result in its row. */
export function similarity(results, names) {
  const vectors = results.slice(0, MOST_SHOWN).map((result) => result.embedding);
  const row = (vector, i) =>
    h(
      "tr",
      h(
        "th",
        { scope: "row" },
        h("div.named", h("b", i + 1), names[i], results[i].truncated && cutBadge()),
      ),
      vectors.map((other, j) => cell(cosine(vector, other), i === j)),
    );
  const titles = vectors.map((_, i) => h("th", { scope: "col" }, i + 1));
  return [
    h(
      "div.scrolls",
      h(
        "table.similarity",
        h("thead", h("tr", h("th", "Cosine similarity"), titles)),
        h("tbody", vectors.map(row)),
      ),
    ),
    h(
      "p.caption",
      `1 is the same direction. Each embedding has ${vectors[0].length} values.`,
      results.length > MOST_SHOWN && ` Only the first ${MOST_SHOWN} are compared.`,
    ),
  ];
}

function cell(value, isItself) {
  if (!Number.isFinite(value)) return h("td.muted", NONE);
  if (isItself) return h("td.muted", value.toFixed(2));
  const strength = Math.round(55 * Math.max(0, value));
  const background = `color-mix(in srgb, var(--latency) ${strength}%, transparent)`;
  return h("td", { style: { background } }, value.toFixed(2));
}
