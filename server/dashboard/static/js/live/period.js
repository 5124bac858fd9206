// The server's counts for single seconds, added up over a longer time.

import { LANES, sum } from "../kit/format.js";

const MODES = Object.keys(LANES);
const REFUSALS = ["deadline_too_tight", "overloaded"];
const BROKEN_PROMISES = ["deadline_exceeded", "worker_failed"];

/** Its rates are NaN if none of it was recorded. Without a `mode`, a figure is for both lanes. */
export class Period {
  constructor(seconds, stepsPerOctave) {
    this.seconds = seconds;
    this.stepsPerOctave = stepsPerOctave;
    this.length = sum(seconds.map((second) => second.length_ms)) / 1000;
  }

  answers(mode) {
    return sum(this.#lanes(mode).map((lane) => sum(Object.values(lane.batch_sizes))));
  }

  get refused() {
    return this.errors(REFUSALS);
  }

  /** Requests that were accepted, and then answered late or not at all. */
  get missed() {
    return sum(this.#lanes().map((lane) => lane.late)) + this.errors(BROKEN_PROMISES);
  }

  get accepted() {
    return this.answers() + this.errors(BROKEN_PROMISES);
  }

  errors(codes) {
    const count = ({ errors }) => sum((codes ?? Object.keys(errors)).map((c) => errors[c] ?? 0));
    return sum(this.seconds.map((second) => count(second.traffic)));
  }

  queueDepth(mode) {
    return sum(this.#lanes(mode).map((lane) => lane.queued_ms)) / 1000 / this.length;
  }

  load(worker) {
    const busyMs = sum(this.seconds.map((second) => second.busy_ms[worker] ?? 0));
    return Math.min(1, busyMs / 1000 / this.length);
  }

  /** `[key, count]` in ascending order, of `total_ms`, `deadline_used` or `batch_sizes`. */
  counts(field, mode) {
    const counts = new Map();
    for (const lane of this.#lanes(mode)) {
      for (const key in lane[field]) counts.set(+key, (counts.get(+key) ?? 0) + lane[field][key]);
    }
    return [...counts].sort(([a], [b]) => a - b);
  }

  percentile(field, share, mode) {
    const counts = this.counts(field, mode);
    let left = share * sum(counts.map(([, count]) => count));
    const found = counts.find(([, count]) => (left -= count) <= 0);
    return found ? 2 ** (found[0] / this.stepsPerOctave) : NaN;
  }

  #lanes(mode) {
    const modes = mode ? [mode] : MODES;
    return this.seconds.flatMap(({ traffic }) => modes.flatMap((m) => traffic.lanes[m] ?? []));
  }
}

export function lastSeconds(state, count) {
  const seconds = state.seconds.filter((each) => each.ended_ms > state.now_ms - count * 1000);
  return new Period(seconds, state.steps_per_octave);
}

/** The last `count` seconds as so many periods, each with its `endedMs`. */
export function divide(state, count, parts) {
  const partMs = (count * 1000) / parts;
  const last = Math.ceil((state.seconds.at(-1)?.ended_ms ?? state.now_ms) / partMs);
  const groups = Array.from({ length: parts }, () => []);
  for (const second of state.seconds) {
    groups[parts - 1 - last + Math.ceil(second.ended_ms / partMs)]?.push(second);
  }
  return groups.map((seconds, i) => {
    const endedMs = (last - parts + 1 + i) * partMs;
    return Object.assign(new Period(seconds, state.steps_per_octave), { endedMs });
  });
}
