// The form, the answer, and the lines that send the same request.

import { segmented } from "../kit/controls.js";
import { fill, h, refill } from "../kit/dom.js";
import { LANES } from "../kit/format.js";
import { card, empty, notice } from "../kit/panels.js";
import { explanation } from "../live/why.js";
import { sendCall } from "../models/call.js";
import { precisionsOf } from "../models/quantize.js";
import { follow, state } from "../store.js";
import { deadlineSlider } from "./deadline.js";
import { inputPicker } from "./kinds.js";
import { sameRequest } from "./lines.js";
import { sender } from "./sender.js";

/** By model: what was entered, and the `last` request with its outcome. Kept until a reload. */
const drafts = new Map();

export function bench(signal) {
  const model = state.shown;
  if (!drafts.has(model.name)) drafts.set(model.name, { mode: "auto" });
  const draft = drafts.get(model.name);
  const answer = h("div.stack.answer", { "aria-live": "polite" });
  const lines = h("div");
  let isAsked = false; // by Send or a file, and not by a change of terms
  let sentDeadline = null; // its box reports a change only when it is left, perhaps after a send

  async function predict() {
    const attempt = input.attempt();
    if (!attempt) return fill(answer, notice("warning", "There is nothing to send yet."));
    const mode = draft.mode === "auto" ? null : draft.mode;
    const terms = { deadline_ms: deadline.value(), mode, precision: precision() };
    const call = { ...attempt.call, query: { ...terms, ...attempt.call.query } };
    sentDeadline = terms.deadline_ms;
    answer.ariaBusy = "true";
    const outcome = await outcomeOf(call, attempt, state.shown);
    draft.last = { ...outcome, call, version: model.version, show: attempt.show };
    answer.ariaBusy = null;
    showLast();
    if (isAsked) answer.scrollIntoView({ block: "nearest" }); // on a phone it is below the form
    isAsked = false;
  }

  function showLast() {
    const { found, call, version, show } = draft.last;
    fill(
      answer,
      version !== model.version && h("p.caption", `This answer is from version ${version}.`),
      found && [show(found), h("hr")],
      explanation(draft.last),
    );
    const about = call.files && "Run it in the folder that has the file.";
    refill(lines, sameRequest(call, draft, about));
  }

  const requests = sender(predict, signal);
  function send() {
    isAsked = true;
    requests.now();
  }
  const again = () => (draft.last || answer.ariaBusy) && requests.soon();
  const input = inputPicker(model, model.offer, draft, send);
  const deadline = deadlineSlider(draft, () => deadline.value() !== sentDeadline && again());
  const precision = () =>
    precisions().some(([v]) => v === draft.precision) ? draft.precision : "";
  const choice = (title, key, options, chosen) => {
    function onChange(value) {
      draft[key] = value;
      again();
    }
    return h("div.field", h("span", title), segmented(title, options, chosen, onChange));
  };
  function onsubmit(event) {
    event.preventDefault();
    send();
  }
  const form = h(
    "form.stack",
    { onsubmit },
    input.node,
    deadline.node,
    h(
      "div.row.apart.last-line",
      choice("Lane", "mode", [["auto", "Auto"], ...Object.entries(LANES)], draft.mode),
      follow(
        precisions,
        (all) => all.length > 0 && choice("Precision", "precision", all, precision()),
      ),
      h("button.primary", "Send"),
    ),
  );

  if (draft.last) showLast();
  else
    fill(answer, empty("Nothing sent yet", "The answer, its lane and its times will show here."));
  return [h("div.columns", card("Request", {}, form), card("Answer", {}, answer)), lines];
}

/** None if the version has no variant, and so there is nothing to choose. */
function precisions() {
  const served = precisionsOf(state.shown);
  return served.length > 1 ? [...served, ["auto", "Auto"]] : [];
}

/** The answer as `found`, with what `explanation` needs, or else the `error`. */
async function outcomeOf(call, { reword }, { inputs, offer }) {
  try {
    const found = await sendCall(call);
    // The costs on offer are for one row of one shape, in the model's own precision.
    const isFixed = inputs.every((tensor) => tensor.shape.lastIndexOf(-1) < 1);
    const isOneRow = call.files?.length === 1 && offer.takes_pictures;
    const isTimed = isFixed && !call.query.precision && (isOneRow || found.served.batch_size === 1);
    return { found, served: found.served, costs: isTimed ? offer.costs : null };
  } catch (error) {
    const facts = error.facts ?? { error: error.message };
    // The server's advice on an unreadable body is for someone who writes a client.
    const words = facts.code === "bad_input" && (await reword?.());
    return { error: { ...facts, error: words || facts.error } };
  }
}
