// Dropping files, naming the model, and following it until it serves and is tuned.

import { get, modelPath, ownPath, request, send, sleep } from "../kit/api.js";
import { action, checkbox, dropZone, field, select } from "../kit/controls.js";
import { fill, h } from "../kit/dom.js";
import { backend, bytes, ms, percent } from "../kit/format.js";
import { badge, card, notice } from "../kit/panels.js";

export const NAME_PATTERN = "[A-Za-z0-9][A-Za-z0-9._\\-]{0,127}";

const ROLES = [
  [/\.(onnx|zip)$/i, "model"],
  [/^tokenizer\.json$/i, "tokenizer"],
  [/(^labels\.json|\.txt)$/i, "labels"],
  [/\.json$/i, "config"],
  [/\.np[yz]$/i, "samples"],
];
const PRESETS = [
  ["", "As the last version, or tensors only"],
  ['{"image": "imagenet"}', "Photos, prepared as for ImageNet"],
];
const STEPS = ["Sending", "Checking", "Timing batches", "Compiling", "Tuning"];
const STEP_OF = { "warming the throughput lane": 2, "preparing the latency lane": 3 };
const POLL_MS = 250;
const PATIENCE_MS = 10_000;

// One for the whole visit, so that an upload goes on, and is still shown, after a look elsewhere.
const node = h("div");
let onChange;

export function uploader(listener) {
  onChange = listener;
  if (!node.firstChild) offer();
  return node;
}

function offer(...outcome) {
  const title = "Drop an ONNX file or a zip here, or choose one";
  const hint = "With it may come a config, labels, a tokenizer.json, samples and external data.";
  fill(node, h("div.stack", outcome, dropZone({ title, hint, multiple: true }, review)));
}

function review(files) {
  const roleOf = (file) => ROLES.find(([pattern]) => pattern.test(file.name))?.[1] ?? "data";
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
    upload(form, options);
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

async function upload(form, { name, activate, tune }) {
  const [steps, status] = [h("ol.steps"), h("p.muted", { role: "status" })];
  function reach(step, text) {
    const stateOf = (i) => (i < step ? "done" : i === step ? "current" : null);
    const shown = tune ? STEPS : STEPS.slice(0, -1);
    fill(
      steps,
      shown.map((label, i) => h("li", { class: stateOf(i) }, label)),
    );
    fill(status, text);
  }
  fill(node, card(`Uploading ${name}`, {}, h("div.stack", steps, status)));
  reach(0, "");
  let trouble = "was not uploaded";
  try {
    const { models } = await get("models");
    const known = models.find((each) => each.name === name)?.versions ?? [];
    const query = { wait: "none", activate: Boolean(activate) };
    const sent = await send(modelPath(name), query, form, (share) => reach(0, percent(share)));
    trouble = "was sent, but its progress was lost";
    const path = modelPath(name, sent.answer.version);
    let model = sent.answer;
    for (; model.state === "loading"; model = await patiently(path)) {
      reach(STEP_OF[model.progress] ?? 1, `Version ${model.version}: ${model.progress}.`);
      await sleep(POLL_MS);
    }
    if (model.state === "failed") {
      // As with curl, a failed upload leaves nothing. But it may have matched an older version.
      if (!known.includes(model.version)) await request("DELETE", path);
      trouble = "was not uploaded";
      throw new Error(model.reason);
    }
    onChange(name);
    if (tune) {
      reach(4, "It is ready for requests already. Tuning only makes it faster.");
      model = await request("POST", ownPath(model, "tune"));
    }
    const serving = await get(modelPath(name));
    const isHeldBack = activate && serving.version !== model.version;
    offer(isHeldBack ? heldBack(model, serving) : success(model, sent.status === 200));
  } catch (error) {
    offer(notice("bad", h("strong", `${name} ${trouble}`), h("p", error.message)));
  }
  onChange(name);
}

/** Another replica may take a few seconds to learn of a new version. */
async function patiently(path) {
  for (const untilMs = performance.now() + PATIENCE_MS; ; await sleep(POLL_MS)) {
    try {
      return await get(path);
    } catch (error) {
      if (error.status !== 404 || performance.now() > untilMs) throw error;
    }
  }
}

function heldBack(model, serving) {
  const { name, version } = model;
  async function promote() {
    const body = JSON.stringify({ version });
    await request("PUT", `${modelPath(name)}/aliases/default`, { body });
    offer(success(model));
    onChange(name);
  }
  const text =
    `Version ${version} of ${name} is ready, ` +
    `but the alias default keeps the traffic on version ${serving.version}.`;
  const button = action("button", `Promote version ${version}`, promote);
  return notice("warning", h("div.row.apart", h("p", { role: "status" }, text), button));
}

function success({ name, version, staged, lanes }, isUnchanged) {
  const link = h("a", { href: `#/models/${name}/${version}` }, `Version ${version} of ${name}`);
  const state = isUnchanged ? "has these files already" : staged ? "is staged" : "is ready";
  const lane = lanes?.latency;
  const speed = lane?.ms && ` A run takes ${ms(lane.ms)} on ${backend(lane.backend)}.`;
  return notice("good", h("p", { role: "status" }, link, ` ${state}.`, speed));
}
