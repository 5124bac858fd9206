// What a version does, in a word.

import { sentence } from "../kit/format.js";
import { badge } from "../kit/panels.js";

export function taskBadge(offer) {
  const { task, reranks, takes_pictures: takesPictures, takes_text: takesText } = offer;
  if (offer.generates) return badge("Text generation");
  if (offer.is_pipeline) return badge("Pipeline");
  if (reranks) return badge("Reranking");
  if (task === "embedding" && takesPictures) return badge("Image embedding");
  if (task === "embedding" && takesText) return badge("Text embedding");
  return task && badge(sentence(task));
}
