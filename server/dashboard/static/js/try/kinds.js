// The kinds of input that a version takes, the one that suits its task first.
//
// A kind has a `label`, its fields as `node`, and `attempt()`. That gives null if there is nothing
// to send, or the `call`, a way to `show` its answer and, perhaps, a way to `reword` its error.

import { get } from "../kit/api.js";
import { segmented } from "../kit/controls.js";
import { fill, h } from "../kit/dom.js";
import { predictCall, rerankCall } from "../models/call.js";
import { countValues, exampleJson, exampleText, TEXTS } from "../models/example.js";
import { fieldsOn } from "./fields.js";
import { picture } from "./picture.js";
import { ranking, results } from "./results.js";
import { similarity } from "./similarity.js";

const MOST_TYPED_VALUES = 2000;
const MOST_MADE_UP_VALUES = 2_000_000;
const MOST_COMPARED = 8;

/** What is entered is kept in `draft`. Files are sent as soon as they are chosen. */
export function inputPicker(model, offer, draft, send) {
  const { task, reranks, takes_pictures: takesPictures, takes_text: takesText } = offer;
  const makers = [
    takesPictures && (task === "embedding" ? photos : photo),
    reranks && passages,
    takesText && (task === "embedding" ? texts : text),
    countValues(model, offer) <= MOST_TYPED_VALUES && json,
    file,
  ];
  const kinds = makers.filter(Boolean).map((make) => make(model, offer, fieldsOn(draft, send)));

  let chosen = kinds.find((kind) => kind.label === draft.kind) ?? kinds[0];
  const holder = h("div.stack", chosen.node);
  function choose(kind) {
    [chosen, draft.kind] = [kind, kind.label];
    fill(holder, kind.node);
  }
  const options = kinds.map((kind) => [kind, kind.label]);
  const tabs = kinds.length > 1 && segmented("Kind of input", options, chosen, choose);
  return { node: h("div.stack", tabs, holder), attempt: () => chosen.attempt() };
}

const SAMPLE_PHOTO = {
  label: "Use the sample photo",
  name: "cat.jpg",
  make: () => get("dashboard/api/photo", { as: "blob" }),
};

function photo(model, offer, fields) {
  const title = "Drop a photo here, or choose one";
  const chosen = fields.files("photo", { title, accept: "image/*", sample: SAMPLE_PHOTO });
  const attempt = (files) => ({
    call: predictCall(model, { files }),
    show: (answer) => results(answer, { photo: files[0] }),
    reword: () => notPictures(files),
  });
  return { label: "Photo", node: chosen.node, attempt: () => ifAny(chosen.value(), attempt) };
}

function photos(model, offer, fields) {
  const title = "Drop a few photos here to compare them, or choose some";
  const options = { title, accept: "image/*", sample: SAMPLE_PHOTO, most: MOST_COMPARED };
  const chosen = fields.files("photos", options);
  const attempt = (files) => ({
    call: predictCall(model, { files }),
    show: (answer) =>
      files.length > 1
        ? similarity(
            answer.results,
            files.map((each) => [picture(each), each.name]),
          )
        : results(answer, { photo: files[0] }),
    reword: () => notPictures(files),
  });
  return { label: "Photos", node: chosen.node, attempt: () => ifAny(chosen.value(), attempt) };
}

function passages(model, offer, fields) {
  const query = fields.text("Query", TEXTS.query, { rows: 1 });
  const listed = fields.lines("Passages", TEXTS.passages);
  const attempt = (documents) => ({
    call: rerankCall(model, query.value(), documents),
    show: (answer) => ranking(answer.results, documents),
  });
  const node = [query.node, listed.node];
  return { label: "Rank", node, attempt: () => ifAny(listed.value(), attempt) };
}

function texts(model, offer, fields) {
  const listed = fields.lines("Texts", TEXTS.compared);
  const prompt = fields.prompt(offer.prompt_names);
  const attempt = (lines) => ({
    call: predictCall(model, { json: { text: lines }, query: { prompt_name: prompt.value() } }),
    show: (answer) => (lines.length > 1 ? similarity(answer.results, lines) : results(answer)),
  });
  const node = [listed.node, prompt.node];
  return { label: "Texts", node, attempt: () => ifAny(listed.value(), attempt) };
}

function text(model, offer, fields) {
  const first = fields.text("Text", exampleText(offer));
  const hint = "Only for a model that judges pairs, such as a premise and a hypothesis.";
  const takesPairs = offer.task === "classification" && !offer.reranks;
  const second = takesPairs ? fields.text("Second text", "", { rows: 2, hint }) : null;
  const prompt = fields.prompt(offer.prompt_names);
  function attempt() {
    const text = first.value();
    const json = second?.value().trim() ? { pairs: [[text, second.value()]] } : { text };
    return {
      call: predictCall(model, { json, query: { prompt_name: prompt.value() } }),
      show: (answer) => results(answer, { text }),
    };
  }
  return { label: "Text", node: [first.node, second?.node, prompt.node], attempt };
}

function json(model, offer, fields) {
  const typed = fields.text("JSON", exampleJson(model, offer), { rows: 6, isCode: true });
  const attempt = (text) => ({
    call: predictCall(model, { text }),
    show: results,
    reword: () => !/^\s*[{[]/.test(text) && 'This is not JSON. Write it as {"inputs": {…}}.',
  });
  return { label: "JSON", node: typed.node, attempt: () => ifAny(typed.value(), attempt) };
}

function file(model, offer, fields) {
  const sample = countValues(model, offer) <= MOST_MADE_UP_VALUES && {
    label: "Use made-up values",
    name: "made-up.json",
    make: () => new Blob([exampleJson(model, offer)]),
  };
  const title = "Drop a .npy, .npz or .json file here, or choose one";
  const chosen = fields.files("file", { title, sample });
  const attempt = ([{ name, bytes }]) => ({
    call: predictCall(model, { files: [{ name, bytes }] }),
    show: results,
    reword: () => !holdsTensors(bytes) && `${name} is not a .npy, .npz or JSON file.`,
  });
  return { label: "File", node: chosen.node, attempt: () => ifAny(chosen.value(), attempt) };
}

const ifAny = (entered, attempt) => (entered.length ? attempt(entered) : null);

/** By how NumPy's files, zips and JSON begin, the last perhaps with a byte order mark. */
const holdsTensors = (bytes) =>
  /^(.NUMPY|PK|[\s\0\ufffd]*[{[])/.test(new TextDecoder().decode(bytes.slice(0, 1024)));

async function notPictures(files) {
  for (const { name, bytes } of files) {
    const decoded = await createImageBitmap(new Blob([bytes])).catch(() => null);
    if (!decoded) return `${name} cannot be read as a picture. Choose a JPEG, PNG or WebP.`;
    decoded.close();
  }
  return null;
}
