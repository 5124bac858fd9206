// A slider on a logarithmic scale, over the ranges in which an idle server takes each lane.

import { h } from "../kit/dom.js";
import { ms } from "../kit/format.js";

const STEPS = 100;
const UNTIMED = { fastest_ms: 1, tight_below_ms: 4 };

export function deadlineSlider({ costs }, onChange) {
  const { fastest_ms: fastest, tight_below_ms: tight } = costs ?? UNTIMED;
  const [least, most] = [fastest / 3, Math.max(1000, 20 * tight)];
  const place = (time) => Math.log(time / least) / Math.log(most / least);
  const timeAt = (share) => Number((least * (most / least) ** share).toPrecision(2));

  const slider = h("input", { type: "range", min: 0, max: STEPS, "aria-label": "Deadline" });
  const box = h("input", { type: "number", min: 0, step: "any", "aria-label": "Deadline in ms" });
  function set(time) {
    if (Number(box.value) !== time) box.value = time;
    slider.value = time ? Math.round(STEPS * place(time)) : STEPS;
    slider.ariaValueText = time ? ms(time) : "none";
  }
  slider.addEventListener("input", () => {
    box.value = timeAt(slider.value / STEPS);
    slider.ariaValueText = ms(Number(box.value));
  });
  box.addEventListener("input", () => set(Number(box.value)));
  slider.addEventListener("change", onChange);
  // Tight if a browser's request can be, since that is the lane that people come to see.
  set(Number((tight > 30 ? 0.9 * tight : 100).toPrecision(2)));

  const zones = [
    ["bad", `Refused under ${ms(fastest)}`, place(fastest)],
    ["latency", `Latency under ${ms(tight)}`, Math.max(0, place(tight) - place(fastest))],
    ["throughput", "Throughput", 1 - place(Math.max(tight, fastest))],
  ];
  const band = ([tone, , share]) => h("i", { class: tone, style: { width: `${100 * share}%` } });
  const node = h(
    "div.field.deadline",
    h("div.row.apart", h("span", "Deadline"), h("label.row", box, h("span.muted", "ms"))),
    h("div.slider", h("div.meter", costs && zones.map(band)), slider),
    costs &&
      h(
        "div.legend",
        zones.map(([tone, text]) => h("span.tag", { class: tone }, text)),
      ),
    h("small", "On an idle server, for the shape that was timed. Decoding counts too. 0 is none."),
  );
  return { node, value: () => Number(box.value) };
}
