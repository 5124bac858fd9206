// Asks the server what is new, as often as it suggests, and keeps a bounded history of it.

import { get } from "../kit/api.js";

const TIMEOUT_MS = 8000;
const RETRY_MS = 1000;
const KEPT_SECONDS = 900;
const KEPT_SPANS = 3000;
const KEPT_CASES = 1000; // of those on time, and as many of the others

export const outcomeOf = (request) =>
  request.error ? "failed" : request.served.miss_cause ? "late" : "on time";

export class Feed extends EventTarget {
  /** The server's last report, with `seconds`, `spans` and `cases` gathered over all of them. */
  state = null;
  problem = null;
  isPaused = false;
  #model;
  #signal;
  #timer;
  #isAsking = false;

  constructor(model, signal) {
    super();
    this.#model = model;
    this.#signal = signal;
    document.addEventListener("visibilitychange", () => this.#poll(), { signal });
  }

  /** Resolves with the first report, however many tries that takes. */
  async start() {
    this.#poll();
    await new Promise((resolve) => this.addEventListener("change", resolve, { once: true }));
    return this;
  }

  /** Calls `listener` now, and after every report. */
  watch(listener) {
    this.addEventListener("change", () => listener(this.state));
    listener(this.state);
  }

  setPaused(isPaused) {
    this.isPaused = isPaused;
    this.announce();
    this.#poll();
  }

  /** Has the listeners draw again. */
  announce() {
    if (this.state) this.dispatchEvent(new Event("change"));
  }

  async #poll() {
    clearTimeout(this.#timer);
    const isResting = this.state && (this.isPaused || document.hidden);
    if (this.#signal.aborted || this.#isAsking || isResting) return;
    this.#isAsking = true;
    this.problem = await this.#ask().catch((error) => error);
    this.#isAsking = false;
    if (this.#signal.aborted) return;
    this.#timer = setTimeout(() => this.#poll(), this.state?.ask_again_ms ?? RETRY_MS);
    this.announce();
  }

  async #ask() {
    let old = this.state;
    let news = await this.#since(old?.now_ms);
    if (old && old.started_ms !== news.started_ms) [old, news] = [null, await this.#since()];
    const grown = new Set(news.spans.map((span) => span.id));
    const spans = [...(old?.spans ?? []).filter((span) => !grown.has(span.id)), ...news.spans];
    const cases = [...(old?.cases ?? []), ...news.cases];
    const newest = (isOnTime) =>
      cases.filter((each) => (outcomeOf(each) === "on time") === isOnTime).slice(-KEPT_CASES);
    // Every server has an overlay, if only an emulated one, and most never use it.
    const isUsed = ({ kind, workers }) =>
      kind !== "overlay" || spans.some((span) => span.worker === workers[0].id);
    this.state = {
      ...news,
      hardware: news.hardware.filter(isUsed),
      seconds: [...(old?.seconds ?? []), ...news.seconds].slice(-KEPT_SECONDS),
      spans: spans.slice(-KEPT_SPANS),
      cases: [...newest(true), ...newest(false)].sort((a, b) => a.number - b.number),
    };
  }

  #since(since_ms) {
    const query = { since_ms, model: this.#model };
    const signal = AbortSignal.any([this.#signal, AbortSignal.timeout(TIMEOUT_MS)]);
    return get("dashboard/api/live", { query, signal });
  }
}
