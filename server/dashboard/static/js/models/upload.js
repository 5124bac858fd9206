// Dropping files, naming the model, and sending them.

import { modelPath, request } from "../kit/api.js";
import { checkbox, dropZone, field, select } from "../kit/controls.js";
import { fill, h, refill } from "../kit/dom.js";
import { bytes, percent, sum } from "../kit/format.js";
import { badge, card, notice } from "../kit/panels.js";
import { refresh } from "../store.js";
import { NAME_PATTERN } from "./changes.js";
import { checkUpload } from "./limits.js";
import { dismissEnded, progressCard, startFollowing } from "./uploads.js";

const ROLES = [
  [/\.(onnx|zip)$/i, "model"],
  [/^tokenizer\.json$/i, "tokenizer"],
  [/(^labels\.json|\.txt)$/i, "labels"],
  [/\.json$/i, "config"],
  [/\.np[yz]$/i, "samples"],
];
// These show that the files are a library's folder, whose settings the server reads as `data`.
const LIBRARY = /^((tokenizer|generation|genai)_config\.json|chat_template\.jinja)$/;
const LIBRARY_DATA = /^((?!(tokenizer|labels|duolane)\.json$).*\.json|(merges|vocab)\.txt)$/;
const PRESETS = [
  ["", "As the last version, or tensors only"],
  ['{"image": "imagenet"}', "Photos, prepared as for ImageNet"],
];

// One for the whole visit, so that sending goes on, and is still shown, after a look elsewhere.
const node = h("div", { "data-key": "upload" });

export function uploader() {
  if (!node.firstChild) offer();
  return node;
}

function offer(problem) {
  const title = "Drop an ONNX file or a zip here, or choose one";
  const hint = "With it may come a config, labels, a tokenizer.json, samples and external data.";
  refill(node, h("div.stack", problem, dropZone({ title, hint, multiple: true }, review)));
}

function review(files) {
  const isLibrary = files.some((file) => LIBRARY.test(file.name));
  const roles = isLibrary ? [[LIBRARY_DATA, "data"], ...ROLES] : ROLES;
  const roleOf = (file) => roles.find(([pattern]) => pattern.test(file.name))?.[1] ?? "data";
  const parts = files.map((file) => [roleOf(file), file]);
  const find = (wanted) => parts.find(([role]) => role === wanted);
  const model = find("model") ?? find("data") ?? parts[0];
  model[0] = "model"; // if it is not one, the server says what it is
  const stem = model[1].name.replace(/\.[^.]*$/, "").replace(/[^\w.-]+/g, "-");
  const value = stem.replace(/^[._-]+/, "").slice(0, 128);
  const name = h("input", { name: "name", value, required: true, pattern: NAME_PATTERN });

  function onsubmit(event) {
    event.preventDefault();
    const options = Object.fromEntries(new FormData(event.target));
    const form = new FormData();
    for (const [role, file] of parts) form.append(role, file);
    if (options.config) form.append("config", options.config);
    upload(form, sum(files.map((file) => file.size)), options);
  }

  const listed = ([role, file]) => h("li", badge(role), file.name, h("small", bytes(file.size)));
  const form = h(
    "form.stack",
    { onsubmit },
    h("ul.files", parts.map(listed)),
    h(
      "div.columns",
      field("Name", name, "Letters, digits, dots and dashes. A name in use gets a new version."),
      !find("config") && field("Inputs", select(PRESETS, "", { name: "config" })),
    ),
    checkbox("Send it traffic once it is ready", { name: "activate", checked: true }),
    checkbox("Tune its kernels at once, rather than when idle", { name: "tune", checked: true }),
    h(
      "div.row",
      h("button.primary", "Upload"),
      h("button", { type: "button", onclick: () => offer() }, "Cancel"),
    ),
  );
  fill(node, card("Upload a model", {}, form));
  name.select();
  name.focus();
}

async function upload(body, size, { name, activate, tune }) {
  dismissEnded();
  const sending = new AbortController();
  const cancel = h("button", { onclick: () => sending.abort() }, "Cancel");
  const panel = progressCard(name, Boolean(tune), 0, percent(0), cancel);
  refill(node, panel);
  try {
    checkUpload(size);
    const sent = await request("POST", `${modelPath(name)}/uploads`, {
      query: { activate: Boolean(activate) },
      body,
      signal: sending.signal,
      undone: "The model was not uploaded.",
      onProgress(share) {
        fill(panel.querySelector("[role=status]"), percent(share));
        cancel.hidden = share === 1; // hanging up would no longer stop it
      },
    });
    startFollowing(sent, Boolean(tune));
    await refresh();
    offer();
  } catch (error) {
    const problem = notice("bad", h("strong", `${name} was not uploaded`), h("p", error.message));
    offer(!sending.signal.aborted && problem);
  }
}
