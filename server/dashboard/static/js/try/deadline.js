// A slider on a logarithmic scale, over the ranges in which an idle server takes each lane.

import { h, update } from "../kit/dom.js";
import { ms } from "../kit/format.js";
import { state, watch } from "../store.js";

const STEPS = 100;
const UNTIMED = { fastest_ms: 1, tight_below_ms: 4 };

const rounded = (time) => Number(time.toPrecision(2));

/** Keeps its value in `draft.deadline_ms`, and its ranges at the shown version's present costs. */
export function deadlineSlider(draft, onChange) {
  const { fastest_ms: fastest, tight_below_ms: tight } = state.shown.offer.costs ?? UNTIMED;
  // The scale stays as it is while the costs drift, or the thumb would move under the pointer.
  const [least, most] = [fastest / 3, Math.max(1000, 20 * tight)];
  const place = (time) => Math.min(1, Math.max(0, Math.log(time / least) / Math.log(most / least)));
  const timeAt = (share) => rounded(least * (most / least) ** share);
  // Tight if a browser's request can be, since that is the lane that people come to see.
  const value = () => draft.deadline_ms ?? rounded(tight > 30 ? 0.9 * tight : 100);

  const slider = h("input", { type: "range", min: 0, max: STEPS, "aria-label": "Deadline" });
  const box = h("input", { type: "number", min: 0, step: "any", "aria-label": "Deadline in ms" });
  function moveSlider() {
    slider.value = value() ? Math.round(STEPS * place(value())) : STEPS;
    slider.ariaValueText = value() ? ms(value()) : "none";
  }
  slider.addEventListener("input", () => {
    box.value = draft.deadline_ms = timeAt(slider.value / STEPS);
    slider.ariaValueText = ms(value());
  });
  box.addEventListener("input", () => {
    draft.deadline_ms = Math.max(0, Number(box.value));
    moveSlider();
  });
  for (const input of [slider, box]) input.addEventListener("change", onChange);
  box.value = value();
  moveSlider();

  const [bands, legend] = [h("div.meter"), h("div.legend")];
  function showRanges(costs) {
    const zones = costs ? zonesOf(costs, place) : [];
    const band = ([tone, , share]) => h("i", { class: tone, style: { width: `${100 * share}%` } });
    const tag = ([tone, text]) => h("span.tag", { class: tone }, text);
    update(bands, zones.map(band));
    update(legend, zones.map(tag));
  }
  watch(bands, () => state.shown.offer.costs, showRanges);
  const node = h(
    "div.field.deadline",
    h("div.row.apart", h("span", "Deadline"), h("label.row", box, h("span.muted", "ms"))),
    h("div.slider", bands, slider),
    legend,
    h("small", "On an idle server, for the shape that was timed. Decoding counts too. 0 is none."),
  );
  return { node, value };
}

const zonesOf = ({ fastest_ms: fastest, tight_below_ms: tight }, place) => [
  ["bad", `Refused under ${ms(fastest)}`, place(fastest)],
  ["latency", `Latency under ${ms(tight)}`, Math.max(0, place(tight) - place(fastest))],
  ["throughput", "Throughput", 1 - place(Math.max(tight, fastest))],
];
