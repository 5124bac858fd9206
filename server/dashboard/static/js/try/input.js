// What to send: a photo, a text, JSON or a file of tensors, whichever the model takes.

import { get } from "../kit/api.js";
import { action, dropZone, segmented, toast } from "../kit/controls.js";
import { fill, h } from "../kit/dom.js";
import { bytes } from "../kit/format.js";
import { countValues, exampleJson } from "../models/example.js";

const MOST_TYPED_VALUES = 2000;
const MOST_MADE_UP_VALUES = 2_000_000;

/** `value()` gives the request's `body`, and whether it is a `photo`. Files are sent at once. */
export function inputPicker(model, offer, send) {
  const values = countValues(model, offer);
  const example = () => exampleJson(model, offer);
  const madeUp = values <= MOST_MADE_UP_VALUES && [
    "Use made-up values",
    () => new File([example()], "made-up.json"),
  ];
  const samplePhoto = [
    "Use the sample photo",
    async () => new File([await get("dashboard/api/photo", { as: "blob" })], "cat.jpg"),
  ];
  const kinds = [
    offer.takes_pictures && [
      "Photo",
      file("Drop a photo here, or choose one", samplePhoto, send, true),
    ],
    offer.takes_text && [
      "Text",
      typed("Text", "A cat sleeps.", (text) => JSON.stringify({ text }), send),
    ],
    values <= MOST_TYPED_VALUES && ["JSON", typed("JSON", example(), (text) => text, send)],
    ["File", file("Drop a .npy, .npz or .json file here, or choose one", madeUp, send)],
  ].filter(Boolean);

  let [[, chosen]] = kinds;
  const holder = h("div", chosen.node);
  const options = kinds.map(([label, kind]) => [kind, label]);
  const tabs = segmented("Kind of input", options, chosen, (kind) =>
    fill(holder, (chosen = kind).node),
  );
  return { node: h("div.stack", kinds.length > 1 && tabs, holder), value: () => chosen.value() };
}

function typed(label, initial, toBody, send) {
  const onkeydown = (event) => event.key === "Enter" && (event.ctrlKey || event.metaKey) && send();
  const attributes = { rows: 6, spellcheck: "false", "aria-label": label, onkeydown };
  const node = h("textarea", { ...attributes, class: label === "JSON" && "code" }, initial);
  return { node, value: () => ({ body: toBody(node.value) }) };
}

function file(title, sample, send, isPhoto) {
  let body;
  const accept = isPhoto && "image/*";
  const zone = dropZone({ title, hint: "It is sent at once.", accept }, ([file]) =>
    take(file).catch((error) => toast(error.message, "bad")),
  );
  async function take(chosen) {
    // Sent from the disk, it would come after its headers, and that wait counts as the request's.
    body = await chosen.arrayBuffer();
    fill(zone.lastChild, `${chosen.name} · ${bytes(chosen.size)}`);
    return send();
  }
  const button = sample && action("button", sample[0], async () => take(await sample[1]()));
  return {
    node: h("div.stack", zone, h("div", button)),
    value: () => ({ body, photo: isPhoto && body }),
  };
}
