// Made-up inputs in the shapes that a version was timed with.

import { sum } from "../kit/format.js";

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
