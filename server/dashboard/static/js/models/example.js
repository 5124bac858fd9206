// Made-up inputs: texts for each task, and tensors in the shapes that a version was timed with.

import { sum } from "../kit/format.js";
import { generationCall, predictCall, rerankCall } from "./call.js";

const MOST_VALUES_IN_A_LINE = 48;

export const TEXTS = {
  plain: "A cat sleeps.",
  begun: "Cats sleep so much because",
  named: "Ada Lovelace wrote to Charles Babbage in London.",
  compared: [
    "A cat sleeps on the sofa.",
    "A kitten is taking a nap.",
    "Interest rates rose again.",
  ],
  query: "How long do cats sleep?",
  passages: ["Dogs need a daily walk.", "A cat sleeps 15 hours a day.", "Cats hunt at dusk."],
};

const shapeOf = (tensor, offer) => offer.shapes[tensor.name] ?? tensor.shape.map(Math.abs);

export const countValues = (model, offer) =>
  sum(model.inputs.map((tensor) => shapeOf(tensor, offer).reduce((a, b) => a * b, 1)));

export function exampleJson(model, offer) {
  const entry = (tensor) => [tensor.name, nest(shapeOf(tensor, offer), valueFor(tensor))];
  return JSON.stringify({ inputs: Object.fromEntries(model.inputs.map(entry)) });
}

function valueFor({ name, datatype }) {
  if (datatype === "BYTES") return "text";
  if (datatype === "BOOL") return true;
  if (/mask/i.test(name)) return 1;
  return datatype.startsWith("FP") ? 0.5 : 0; // an integer may be an index
}

const nest = ([size, ...rest], value) =>
  size === undefined ? value : Array(size).fill(nest(rest, value));

/** A request that shows what the version is for. */
export function exampleCall(model, offer) {
  if (offer.generates) {
    const prompt = offer.generates.chats ? [{ role: "user", content: TEXTS.query }] : TEXTS.begun;
    return generationCall(model, prompt, { max_tokens: 64 });
  }
  if (offer.reranks) return rerankCall(model, TEXTS.query, TEXTS.passages);
  if (offer.takes_pictures) return predictCall(model, { files: [{ name: "photo.jpg" }] });
  if (offer.takes_text) return predictCall(model, { json: { text: exampleText(offer) } });
  if (countValues(model, offer) <= MOST_VALUES_IN_A_LINE) {
    return predictCall(model, { text: exampleJson(model, offer) });
  }
  const name = `inputs.${model.inputs.length > 1 ? "npz" : "npy"}`;
  return predictCall(model, { files: [{ name }] });
}

export const exampleText = ({ task }) => (task === "entities" ? TEXTS.named : TEXTS.plain);
