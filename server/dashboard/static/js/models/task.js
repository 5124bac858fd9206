// What a version does, in a word.

import { sentence } from "../kit/format.js";
import { badge } from "../kit/panels.js";

export function taskBadge({ task, reranks, takes_pictures: takesPictures }) {
  if (reranks) return badge("Reranking");
  if (task === "embedding") return badge(takesPictures ? "Image embedding" : "Text embedding");
  return task && badge(sentence(task));
}
