// Try it for a model that generates text: a chat or, without a chat template, a text to go on with.

import { events } from "../kit/api.js";
import { field, segmented } from "../kit/controls.js";
import { fill, h, refill, update } from "../kit/dom.js";
import { card, empty } from "../kit/panels.js";
import { gapBars, paceFigures } from "../live/pace.js";
import { explanation } from "../live/why.js";
import { generationCall } from "../models/call.js";
import { TEXTS } from "../models/example.js";
import { precisionsOf } from "../models/quantize.js";
import { follow, state } from "../store.js";
import { sameRequest } from "./lines.js";

const MOST_TOKENS_AT_FIRST = 256;

const TERMS = [
  ["first_token_ms", "First token, ms"],
  ["per_token_ms", "Each gap, ms"],
  ["deadline_ms", "Deadline, ms"],
  ["max_tokens", "Most tokens", { min: 1, step: 1 }],
  ["temperature", "Temperature", { max: 2 }],
];

/** By model: its `turns`, the `text` that is being typed, its `terms`, and the `last` request. */
const drafts = new Map();

/** A round figure that leaves room for a few times the measured cost. */
const roomy = (leastMs, costMs) => leastMs * Math.ceil((4 * costMs) / leastMs || 1);

const newDraft = ({ offer: { generates }, generation }) => ({
  turns: [],
  text: generates.chats ? TEXTS.query : TEXTS.begun,
  terms: {
    first_token_ms: generates.first_token_ms || roomy(2000, 100 * generation?.ms_per_prompt_token),
    per_token_ms: generates.per_token_ms || roomy(100, generation?.ms_by_streams[1]),
    deadline_ms: 0,
    max_tokens: Math.min(generates.max_tokens, MOST_TOKENS_AT_FIRST),
    temperature: 0.7,
  },
});

export function chat(signal) {
  const model = state.shown;
  const { chats } = model.offer.generates;
  if (!drafts.has(model.name)) drafts.set(model.name, newDraft(model));
  const draft = drafts.get(model.name);
  const log = h("div.turns", { role: "log", "aria-label": "Turns", tabindex: 0 });
  const [pace, lines] = [h("div.stack"), h("div")];
  const terms = termsForm(draft.terms);
  let sending = null; // an AbortController, while an answer is coming
  let isDrawDue = false;

  async function send() {
    if (sending || !draft.text.trim() || !terms.reportValidity()) return;
    const [before, question] = [chats ? draft.turns : [], { role: "user", content: draft.text }];
    const answer = { role: "assistant", content: "" };
    const prompt = chats ? [...before, question] : question.content;
    const precision = precisions().some(([v]) => v === draft.precision) && draft.precision;
    const call = generationCall(model, prompt, { ...draft.terms, ...(precision && { precision }) });
    const last = (draft.last = { call, arrivalsMs: [] });
    draft.turns = [...before, question, answer];
    if (chats) box.value = draft.text = "";
    sending = new AbortController();
    refill(lines, linesFor(draft));
    draw();
    log.scrollTop = log.scrollHeight;

    await receive(last, AbortSignal.any([signal, sending.signal]), (text) => {
      answer.content += text;
      drawSoon();
    });
    if (!last.served && !answer.content) {
      draft.turns = before; // so that it can be sent again, on other terms
      box.value = draft.text ||= question.content;
    }
    sending = null;
    draw();
  }

  /** Once a frame at most, since the browser may share its cores with the model. */
  function drawSoon() {
    if (!isDrawDue) requestAnimationFrame(draw);
    isDrawDue = true;
  }

  function draw() {
    isDrawDue = false;
    const isAtTheEnd = log.scrollHeight - log.scrollTop - log.clientHeight < 24;
    update(log, draft.turns.length ? turns(draft.turns, chats) : invitation(chats));
    if (isAtTheEnd) log.scrollTop = log.scrollHeight;
    fill(pace, draft.last ? paceOf(draft.last) : paceFigures(draft.terms));
    log.ariaBusy = sending && "true";
    button.textContent = sending ? "Stop" : "Send";
    clear.disabled = Boolean(sending);
  }

  function onkeydown(event) {
    const isSend = chats ? !event.shiftKey : event.ctrlKey || event.metaKey;
    if (event.key !== "Enter" || event.isComposing || !isSend) return;
    event.preventDefault();
    send();
  }
  const label = chats ? "Message" : "Text to go on with";
  const oninput = () => (draft.text = box.value);
  const box = h("textarea", { rows: 2, "aria-label": label, oninput, onkeydown }, draft.text);
  const button = h("button.primary", { onclick: () => (sending ? sending.abort() : send()) });
  function startOver() {
    draft.turns = [];
    draw();
  }
  const clear = h("button.quiet", { onclick: startOver }, "Clear");
  const choose = (value) => (draft.precision = value);
  const precisionChoice = follow(
    precisions,
    (all) => all.length > 1 && segmented("Precision", all, draft.precision ?? "", choose),
  );

  draw();
  if (draft.last) fill(lines, linesFor(draft));
  const about = "It is refused at once if the server cannot keep this pace. 0 asks for no promise.";
  return [
    h(
      "div.columns",
      card(
        chats ? "Chat" : "Completion",
        { tools: clear },
        h("div.stack", log, field(label, box), h("div.row.end.last-line", precisionChoice, button)),
      ),
      card("Pace", { about }, h("div.stack", terms, pace)),
    ),
    lines,
  ];
}

const precisions = () => precisionsOf(state.shown);

const linesFor = (draft) =>
  sameRequest(draft.last.call, draft, 'Add "stream": true to get each token as it is made.');

function termsForm(terms) {
  function entry([key, label, limits]) {
    const oninput = (event) => (terms[key] = Number(event.target.value));
    const attributes = { type: "number", min: 0, step: "any", required: true, ...limits };
    return field(label, h("input", { ...attributes, value: terms[key], oninput }));
  }
  return h("form.terms", { onsubmit: (event) => event.preventDefault() }, TERMS.map(entry));
}

const invitation = (chats) =>
  chats
    ? empty("Nothing said yet", "Enter sends a message, and Shift+Enter begins a new line.")
    : empty("Nothing sent yet", "This model has no chat template, so it goes on with your text.");

const turns = (all, chats) =>
  chats
    ? all.map(({ role, content }) => h("p.turn", { class: role }, content))
    : h("p.turn", h("span.muted", all[0].content), h("span.assistant", all[1].content));

/** Streams the answer to `last.call`, and notes in `last` when its parts came and how it ended. */
async function receive(last, signal, onText) {
  const body = JSON.stringify({ ...last.call.json, stream: true });
  const sentMs = performance.now();
  try {
    const options = { body, signal, undone: "The request did not run." };
    for await (const { choices, served } of events(last.call.path, options)) {
      if (served) last.served = served;
      else last.arrivalsMs.push(performance.now() - sentMs);
      onText(choices[0].delta?.content ?? choices[0].text);
    }
  } catch (error) {
    if (signal.aborted) last.isStopped = true;
    else last.error = error.facts ?? { error: error.message };
  }
}

/** The page's own measurements, until the server's come with the last chunk. */
function paceOf({ call, arrivalsMs, served, error, isStopped }) {
  if (error) return explanation({ error });
  const gapsMs = arrivalsMs.slice(1).map((time, i) => time - arrivalsMs[i]);
  const soFar = {
    ...call.json,
    time_to_first_token_ms: arrivalsMs[0],
    longest_gap_ms: Math.max(...gapsMs),
    completion_tokens: arrivalsMs.length,
    decode_ms: arrivalsMs.at(-1) - arrivalsMs[0],
  };
  return [
    paceFigures(served ?? soFar),
    gapBars(gapsMs, call.json.per_token_ms),
    h("p.caption", "The gaps between tokens, as this page received them. The line is the promise."),
    served && explanation({ served }, { hasFigures: false }),
    isStopped && h("p", "You stopped it, and the server has freed its place."),
  ];
}
