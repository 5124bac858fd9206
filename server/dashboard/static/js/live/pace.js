// A generation's pace beside its promises.

import { h } from "../kit/dom.js";
import { count, ms, number } from "../kit/format.js";
import { figure } from "../kit/panels.js";

const MOST_BARS = 120;

const ENDINGS = {
  end_token: "The model ended it.",
  stop: "A stop string ended it.",
  max_tokens: "It reached its limit of tokens.",
  deadline: "Its deadline ended it.",
  client: "Its client left.",
};

export const isGeneration = (served) => "ended_by" in served;

export function generationStory(served) {
  const { prompt_tokens: prompt, cached_tokens: cached, batch_size: streams } = served;
  const saved = cached ? `, ${number(cached)} of them cached` : "";
  return [
    `Its prompt had ${count(prompt, "token")}${saved}.`,
    streams > 1 ? `It shared steps with up to ${count(streams - 1, "other")}.` : "It ran alone.",
    ENDINGS[served.ended_by],
    served.fallback && `ONNX Runtime ran it. ${served.fallback}`,
  ];
}

/** Of `served`, or of the same fields as a page has measured them so far. */
export function paceFigures(pace) {
  const beside = (label, time, promise) =>
    figure(
      label,
      ms(time),
      promise ? `Promised ${ms(promise)}` : "No promise",
      promise > 0 && time >= 0 && (time <= promise ? "good" : "warning"),
    );
  const tokens = pace.completion_tokens;
  const rate = tokens > 1 ? (1000 * (tokens - 1)) / pace.decode_ms : NaN;
  return h(
    "div.figures.plain",
    beside("First token", pace.time_to_first_token_ms, pace.first_token_ms),
    beside("Longest gap", pace.longest_gap_ms, pace.per_token_ms),
    figure("Tokens/s", number(rate), tokens ? count(tokens, "token") : ""),
  );
}

/** A bar for each of the latest gaps, and a line at the promise. */
export function gapBars(gapsMs, promiseMs) {
  const shown = gapsMs.slice(-MOST_BARS);
  const height = (time) => `${(100 * time) / Math.max(1.15 * promiseMs, ...shown)}%`;
  const bar = (time) =>
    h("i", {
      class: promiseMs > 0 && time > promiseMs ? "warning" : "throughput",
      style: { height: height(time) },
    });
  return h(
    "div.gaps",
    { role: "img", "aria-label": "The gaps between tokens" },
    shown.map(bar),
    promiseMs > 0 && h("b", { style: { bottom: height(promiseMs) } }),
  );
}
