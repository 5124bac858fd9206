// Why a request went where it did, and where its time went.

import { dialog, select } from "../kit/controls.js";
import { fill, h } from "../kit/dom.js";
import { backend, clock, count, LANES, ms, sum } from "../kit/format.js";
import { badge, facts, laneTag, meter, notice } from "../kit/panels.js";
import { versionOf } from "../store.js";
import { generationStory, isGeneration, paceFigures } from "./pace.js";

const STAGES = [
  ["receive_ms", "Receiving", "faint"],
  ["preprocess_ms", "Decoding", "neutral"],
  ["queue_ms", "Waiting", "warning"],
  ["run_ms", "Running"],
  ["prefill_ms", "Prompt", "paused"],
  ["decode_ms", "Generating"],
  ["preempted_ms", "Paused", "paused"],
  ["postprocess_ms", "Answering", "faint"],
];

const MISSES = {
  slow_receive: "its body came slowly",
  slow_preprocess: "decoding it took long",
  long_queue: "the work ahead of it ran slower than predicted",
  slow_run: "the run itself was slow, so something else may be using the device",
  preempted: "the latency lane paused it for longer than predicted",
  slow_postprocess: "writing the answer took long",
  admitted_late: "it was accepted without a promise",
  slow_first_token: "its first token came later than promised",
  long_gap: "a gap between two tokens was longer than promised",
  past_deadline: "it went on past its deadline",
};

const FAILURES = {
  deadline_too_tight: ["Refused", "Refused at once: the deadline cannot be met"],
  overloaded: ["Refused", "Refused at once: there was no room"],
  rate_limited: ["Refused", "Refused at once: the key is over its rate"],
  bad_input: ["Bad input", "The input could not be used"],
  too_large: ["Too large", "The input is too large"],
  deadline_exceeded: ["Expired", "Accepted, but it could not start in time"],
};

export function outcomeBadge({ served, error }) {
  if (error) return badge(FAILURES[error.code]?.[0] ?? "Failed", "bad");
  if (served.miss_cause) return badge("Late", "warning");
  return served.deadline_met ? badge("On time", "good") : badge("Cut short");
}

/** `costs` are those of this request's shape, if they are known. */
function whyThisLane({ reason, mode, deadline_ms: deadline }, costs) {
  const limit = costs?.tight_below_ms;
  const given = `Its deadline of ${ms(deadline)}`;
  const isTight = deadline > 0 && deadline < limit;
  if (reason === "pinned") return `It asked for this lane, with mode=${mode}.`;
  if (reason === "late") {
    return `${given} did not fit, and it asked for on_miss=run, so it ran behind all promised work.`;
  }
  if (reason === "spill") {
    return "The throughput lane had a backlog, and the latency lane was idle or cheaper for it.";
  }
  if (reason === "tight") {
    if (!isTight) return `${given} could be promised by the latency lane only.`;
    return `${given} is tight: under ${ms(limit)}. The throughput lane takes ${ms(
      costs.run_ms.throughput,
    )} for a run and can be paused, so it does not promise that little.`;
  }
  if (isTight) return `${given} is tight, but only the throughput lane had room for it.`;
  const kept = "so it took the throughput lane and left the latency lane free for urgent work.";
  return deadline ? `${given} left time to spare, ${kept}` : `It had no deadline, ${kept}`;
}

function story(served, costs) {
  const cause = served.miss_cause;
  const told = isGeneration(served) ? generationStory(served) : runStory(served, costs);
  return [...told, cause && `It was late because ${MISSES[cause] ?? cause}.`].filter(Boolean);
}

function runStory(served, costs) {
  const { batch_size: rows, preempted_ms: paused } = served;
  return [
    whyThisLane(served, costs),
    rows > 1 ? `It ran in a batch of ${rows} rows.` : "It ran alone.",
    paused > 0 && `The run was paused for ${ms(paused)} to let urgent requests through.`,
    served.fallback && `The lane ran ONNX Runtime for it. ${served.fallback}`,
  ];
}

function stages(served) {
  const own = STAGES.filter(([key]) => key in served);
  const parts = own.map(([key, label, tone]) => [
    served[key],
    key === "preprocess_ms" && isGeneration(served) ? "Tokenizing" : label,
    tone ?? served.mode,
  ]);
  const whole = Math.max(served.deadline_ms, sum(parts.map(([time]) => time)));
  const bar = meter(...parts.map(([time, , tone]) => [time / whole, tone]));
  if (served.deadline_ms) {
    bar.append(h("b", { style: { left: `${(100 * served.deadline_ms) / whole}%` } }));
  }
  return h(
    "div.stages",
    h(
      "div.row.apart",
      h("strong", `Took ${ms(served.total_ms)}`),
      h("span.muted", served.deadline_ms ? `Deadline ${ms(served.deadline_ms)}` : "No deadline"),
    ),
    bar,
    h(
      "div.legend",
      parts.map(
        ([time, label, tone]) =>
          time > 0 && h("span.tag", { class: tone }, label, h("b", ms(time))),
      ),
    ),
  );
}

/** Of a case from the history, or of anything else with `served` and `costs`, or `error`. */
export function explanation(request, { hasFigures = true } = {}) {
  const { served, costs, error } = request;
  if (error) {
    const title = FAILURES[error.code]?.[1] ?? "The request failed";
    return notice("bad", h("strong", title), h("p", error.error));
  }
  return [
    h(
      "div.row",
      h("h3.tag", { class: served.mode }, `${LANES[served.mode]} lane`),
      outcomeBadge(request),
      badge(`${backend(served.backend)} · ${served.precision.toUpperCase()}`),
    ),
    h("p", story(served, costs).join(" ")),
    hasFigures && isGeneration(served) && paceFigures(served),
    stages(served),
  ];
}

function particulars({ id, model, version, ended_ms, served, costs, run, error }) {
  const cost = ([mode, time]) => h("div", laneTag(mode), ` ${ms(time)}`);
  const named = version ? `${model}, version ${version}` : model;
  const href = `#/models/${model}/${version}`;
  return facts(
    ["Model", versionOf(model, version) ? h("a", { href }, named) : named],
    ["Request", h("code", id)],
    ["Ended", clock(ended_ms)],
    ["Code", error && h("code", error.code)],
    ["Reason", served?.reason && h("code", served.reason)],
    ["Predicted", run && `${ms(served.predicted_ms)}, ${ms(run.predicted_wait_ms)} of it waiting`],
    ["Predicted", error?.predicted_ms && ms(error.predicted_ms)],
    ["Alone it costs", costs && Object.entries(costs.run_ms).map(cost)],
    ["Device", served?.device],
  );
}

export function describeSpan(span) {
  const work = span.is_probe ? "the server's own timing" : count(span.requests, "request");
  return [
    span.model ?? "A model that is not serving",
    span.runs > 1 ? `${work} in ${span.runs} runs` : work,
    ms(span.busy_ms),
    span.paused_ms > 0 && `paused ${ms(span.paused_ms)}`,
    span.failed && "failed",
  ]
    .filter(Boolean)
    .join(" · ");
}

/** Opens a drawer on these requests, which ran in `span` if given: a run, or a generation's step. */
export function explain(requests, span, isStep) {
  const body = h("div.stack");
  const show = (request) => fill(body, explanation(request), particulars(request));
  const choices = requests.map((request, i) => [
    i,
    `${i + 1} of ${requests.length}: ${request.id}`,
  ]);
  const onchange = (event) => show(requests[event.target.value]);
  if (requests.length) show(requests[0]);
  else if (span.is_probe) body.append("The server warms and times a model when it loads it.");
  else if (isStep) body.append("A generation's own record shows here once it has ended.");
  else body.append("Under heavy traffic only a sample of requests is kept, and none of these was.");
  dialog(
    "dialog.drawer",
    requests.length ? "Why it went there" : "A run",
    span && h("p.muted", describeSpan(span)),
    requests.length > 1 && select(choices, 0, { onchange, "aria-label": "Request in this run" }),
    body,
  );
}
