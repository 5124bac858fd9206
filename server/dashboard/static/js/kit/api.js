// Requests to the server. Paths are relative, so the page also works behind a path prefix.

import { recall, startOver } from "./tab.js";

const UNREACHABLE = "The server cannot be reached.";
const RETRIES = 5;
const LONGEST_WAIT_MS = 30_000;
const LAST_ANSWERS_MS = 2000;

/** The outcomes of requests that have an `undone`. Those that the key was refused for stay. */
const underWay = new Set();
let isRefused = false;

class ApiError extends Error {
  constructor(status, facts) {
    super(facts.error);
    this.status = status;
    this.facts = facts;
  }
}

export function modelPath(name, version) {
  const path = `models/${encodeURIComponent(name)}`;
  return version == null ? path : `${path}/versions/${encodeURIComponent(version)}`;
}

/** For the routes that exist only for this page. */
export const ownPath = (model, rest) =>
  `dashboard/api/${modelPath(model.name, model.version)}/${rest}`;

export function address(path, query = {}) {
  const given = Object.entries(query).filter(([, value]) => value != null && value !== "");
  return given.length ? `${path}?${new URLSearchParams(given)}` : path;
}

/**
 * `undone` is a sentence on what was not done if the key is refused. It must name no model, since
 * the next key may not see it. `onProgress` is told what share of the body has left.
 */
export function request(method, path, options = {}) {
  const answer = patiently(() => (options.onProgress ? byXhr : byFetch)(method, path, options));
  if (options.undone) {
    const outcome = answer.then(
      () => null,
      (error) => error.status === 401 && options.undone,
    );
    underWay.add(outcome);
    outcome.then((undone) => undone || underWay.delete(outcome));
  }
  answer.catch((error) => error.status === 401 && keyRefused());
  return answer;
}

export const get = (path, options) => request("GET", path, options);

/** Posts, and yields the JSON of each server-sent event up to OpenAI's `[DONE]`. */
export async function* events(path, options) {
  const response = await request("POST", path, { ...options, as: null });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let [rest, isDone] = ["", false];
  for (;;) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) break;
    const whole = (rest + value).split("\n\n");
    rest = whole.pop();
    for (const text of whole.map((event) => event.slice("data: ".length))) {
      isDone = text === "[DONE]";
      const data = isDone ? null : JSON.parse(text);
      if (data?.error) throw failure(response.status, text);
      if (data) yield data;
    }
  }
  if (!isDone) throw new ApiError(0, { error: "The answer broke off." });
}

/** Clears the tab, once it is known which of the requests under way were refused too. */
export async function keyRefused() {
  if (isRefused) return;
  isRefused = document.body.hidden = true;
  const limit = sleep(LAST_ANSWERS_MS);
  const undone = await Promise.all([...underWay].map((each) => Promise.race([each, limit])));
  startOver(recall("key") ? { refusal: [...new Set(undone.filter(Boolean))] } : {});
}

const sleep = (ms) => new Promise((resolve) => setTimeout(resolve, ms));

/** A request over the key's rate was not begun, so it is safe to send it again. */
async function patiently(send) {
  for (let left = RETRIES; ; left--) {
    try {
      return await send();
    } catch (error) {
      const { code, retry_after_ms: waitMs } = error.facts ?? {};
      if (!(left && code === "rate_limited" && waitMs <= LONGEST_WAIT_MS)) throw error;
      await sleep(waitMs);
    }
  }
}

async function byFetch(method, path, { query, body, signal, key, as = "json" }) {
  const options = { method, body, signal, headers: headers(key), cache: "no-store" };
  try {
    const response = await fetch(address(path, query), options);
    if (!response.ok) throw failure(response.status, await response.text());
    return as ? await response[as]() : response;
  } catch (error) {
    if (error instanceof ApiError || error.name === "AbortError") throw error;
    throw new ApiError(0, { error: UNREACHABLE });
  }
}

function byXhr(method, path, { query, body, signal, onProgress }) {
  return new Promise((resolve, reject) => {
    signal?.throwIfAborted();
    const xhr = new XMLHttpRequest();
    xhr.open(method, address(path, query));
    for (const header of Object.entries(headers())) xhr.setRequestHeader(...header);
    signal?.addEventListener("abort", () => xhr.abort());
    xhr.upload.onprogress = (event) => onProgress(event.loaded / event.total);
    xhr.onabort = () => reject(new DOMException("It was cancelled.", "AbortError"));
    xhr.onerror = () => reject(new ApiError(0, { error: UNREACHABLE }));
    xhr.onload = () => {
      if (xhr.status >= 300) reject(failure(xhr.status, xhr.responseText));
      else resolve(xhr.responseText);
    };
    xhr.send(body);
  }).then(JSON.parse);
}

const headers = (key = recall("key")) => (key ? { authorization: `Bearer ${key}` } : {});

function failure(status, text) {
  let facts;
  try {
    facts = JSON.parse(text);
  } catch {
    // A proxy's own error page.
  }
  if (!facts?.error) return new ApiError(status, { error: `The answer was HTTP ${status}.` });
  // The routes of OpenAI and Cohere word their errors for those clients.
  return new ApiError(status, { ...facts, error: facts.message ?? facts.error });
}
