import { access, modelPath } from "../kit/api.js";
import { copyable } from "../kit/controls.js";
import { card } from "../kit/panels.js";
import { countValues, exampleJson } from "./example.js";

const MOST_VALUES = 48;

// An input's name is in the body, and must stay text in the user's shell too.
const quote = (text) => `'${text.replaceAll("'", "'\\''")}'`;

export function curlCard(model, offer) {
  const address = new URL(`${modelPath(model.name, model.version)}/predict`, location.href);
  if (offer.costs) {
    address.searchParams.set("deadline_ms", Math.ceil(offer.costs.tight_below_ms / 50 + 1) * 50);
  }
  const key = access.keys ? ['-H "Authorization: Bearer $DUOLANE_API_KEY"'] : [];
  const line = ["curl", ...key, body(model, offer), quote(address.href)].join(" ");
  const about = "Leave /versions/… out to follow the model's traffic rules.";
  return card("Call it", { about }, copyable(line));
}

function body(model, offer) {
  if (offer.takes_pictures) return "--data-binary @photo.jpg";
  if (offer.takes_text) return `-d '{"text": "A cat sleeps."}'`;
  if (countValues(model, offer) <= MOST_VALUES) return `-d ${quote(exampleJson(model, offer))}`;
  return `--data-binary @inputs.${model.inputs.length > 1 ? "npz" : "npy"}`;
}
