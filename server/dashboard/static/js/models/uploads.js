// Follows uploads until they serve and are tuned. The server loads them, with or without this page.

import { modelPath, ownPath } from "../kit/api.js";
import { action, toast } from "../kit/controls.js";
import { h } from "../kit/dom.js";
import { backend, ms } from "../kit/format.js";
import { card, notice } from "../kit/panels.js";
import { recall, remember } from "../kit/tab.js";
import { change, follow, modelNamed, redraw, state, versionOf, watch } from "../store.js";
import { giveAllTraffic } from "./changes.js";
import { trafficNow } from "./traffic.js";

const STEPS = ["Sending", "Checking", "Timing batches", "Compiling", "Tuning"];
const STEP_OF = {
  "warming the throughput lane": 2,
  "preparing the latency lane": 3,
  "storing it": 3,
};
const TUNING = 4;
const PATIENCE_MS = 10_000; // only the replica that got an upload knows of it
const LOST = "The server no longer knows of this upload. It may have been restarted.";

/** By id, those that this tab sent or saw loading: the server's last word, and if it `tunes`. */
const followed = recall("uploads") ?? {};
const [seenMs, tuning] = [new Map(), new Set()];

function note(id, facts) {
  if (facts) followed[id] = { ...followed[id], ...facts };
  else delete followed[id];
  remember("uploads", followed);
}

export const startFollowing = (upload, tunes) => note(upload.id, { ...upload, tunes });

const isUnderWay = (upload) =>
  upload.state === "loading" || (upload.state === "ready" && upload.tunes);

export function dismissEnded() {
  for (const upload of Object.values(followed)) if (!isUnderWay(upload)) note(upload.id, null);
  redraw();
}

/** Goes on for as long as `node` is there, whichever page is shown. */
export function followUploads(node) {
  const select = () => [state.uploads, Object.keys(followed), lost()];
  watch(node, select, ([uploads, , lostIds]) => {
    for (const upload of uploads) {
      if (upload.state === "loading" || followed[upload.id]) note(upload.id, upload);
      if (upload.state === "ready" && followed[upload.id]?.tunes) tune(upload);
    }
    for (const id of lostIds) {
      note(
        id,
        followed[id].state === "ready" ? { tunes: false } : { state: "failed", reason: LOST },
      );
    }
  });
}

/** The ids of the uploads under way that a server in reach has not listed for some time. */
function lost() {
  const [now, listed] = [performance.now(), new Set(state.uploads.map(({ id }) => id))];
  const ids = Object.values(followed)
    .filter((upload) => isUnderWay(upload) && !tuning.has(upload.id))
    .map(({ id }) => id);
  for (const id of ids) if (listed.has(id) || state.problem || !seenMs.has(id)) seenMs.set(id, now);
  return ids.filter((id) => now - seenMs.get(id) > PATIENCE_MS);
}

async function tune(upload) {
  if (tuning.has(upload.id)) return;
  tuning.add(upload.id);
  await change("POST", ownPath(upload, "tune")).catch((error) =>
    toast(`${upload.name} was not tuned. ${error.message}`, "bad"),
  );
  note(upload.id, { tunes: false });
  redraw();
}

export const uploadReports = () =>
  follow(
    () => Object.keys(followed),
    (ids) => ids.map(report),
  );

function report(id) {
  const select = () => {
    const upload = followed[id];
    const model = upload.state === "ready" && modelNamed(upload.name);
    const isServing = model && model.version === upload.version;
    return [upload, model && model.rollout, isServing && model.lanes?.latency];
  };
  return follow(select, ([upload, rollout, lane]) => {
    const { name, state: status, progress, tunes } = upload;
    if (status === "loading") {
      const button = action("button", "Cancel", () => cancel(upload));
      return progressCard(name, tunes, STEP_OF[progress] ?? 1, `Now ${progress}.`, button);
    }
    if (isUnderWay(upload)) {
      const text = "It is ready for requests already. Tuning only makes it faster.";
      return progressCard(name, tunes, TUNING, text);
    }
    if (status === "ready")
      return versionOf(name, upload.version) && outcome(upload, rollout, lane);
    const text = status === "failed" ? upload.reason : "The upload was cancelled.";
    const words = h("div", h("strong", `${name} was not uploaded`), h("p", text));
    return ended(upload, status === "failed" ? "bad" : "warning", words);
  });
}

function cancel({ name, id }) {
  const undone = "The upload was not cancelled.";
  return change("POST", `${modelPath(name)}/uploads/${id}/cancel`, { undone });
}

export function progressCard(name, tunes, step, text, cancelButton) {
  const stateOf = (i) => (i < step ? "done" : i === step ? "current" : null);
  const labels = tunes ? STEPS : STEPS.slice(0, TUNING);
  const steps = labels.map((label, i) => h("li", { class: stateOf(i) }, label));
  const body = h("div.stack", h("ol.steps", steps), h("p.muted", { role: "status" }, text));
  return card(`Uploading ${name}`, { tools: cancelButton }, body);
}

/** Says how the version stands now, which may not be how the upload left it. */
function outcome(upload, rollout, lane) {
  const { name, version, is_new: isNew } = upload;
  const { state: status, staged, traffic } = versionOf(name, version);
  const link = h("a", { href: `#/models/${name}/${version}` }, `Version ${version} of ${name}`);
  const standing = status !== "ready" ? `is now ${status}` : staged ? "is staged" : "is ready";
  const sentences = [
    isNew ? `${standing}.` : `has these files already, and ${standing}.`,
    traffic < 1 && trafficNow(rollout),
    lane?.ms && `A run takes ${ms(lane.ms)} on ${backend(lane.backend)}.`,
  ];
  const words = h("p", { role: "status" }, link, " ", sentences.filter(Boolean).join(" "));
  const onclick = () => giveAllTraffic(name, version, "Promote");
  const isIdle = status === "ready" && !traffic;
  const promote = isIdle && h("button", { onclick }, `Promote version ${version}`);
  return ended(upload, traffic || staged ? "good" : "warning", words, promote);
}

function ended({ id }, tone, words, button) {
  function onclick() {
    note(id, null);
    redraw();
  }
  const buttons = h("div.row", button, h("button.quiet", { onclick }, "Dismiss"));
  return notice(tone, h("div.row.apart", { "data-key": id }, words, buttons));
}
