// The one copy of the server's state. Views follow it, and keep none of their own.

import { get, keyRefused, request } from "./kit/api.js";
import { h, refill } from "./kit/dom.js";
import { recall } from "./kit/tab.js";

const TIMEOUT_MS = 8000;

/**
 * The last answer of `dashboard/api/state`, and the `problem` that keeps it from being renewed.
 * `shown` is the version that the page is about: undefined until it comes, null if there is none.
 */
export const state = { access: null, models: [], uploads: [], ask_again_ms: 1000, problem: null };

export const isAdmin = () => state.access.scope === "admin";
export const mayChange = () => isAdmin() && !state.access.read_only;
export const modelNamed = (name) => state.models.find((model) => model.name === name);
export const versionOf = (name, number) =>
  modelNamed(name)?.rollout.versions.find((each) => each.version === number);

const watchers = new Set();
let [wanted, latest, timer, asking] = [{}, null, null, new AbortController()];

/**
 * Calls `listener` with what `select` gives, now and whenever that changes, until `node` has left
 * the page. The signal that it also gets ends at the next call.
 */
export function watch(node, select, listener) {
  let [seen, turn] = [null, new AbortController()];
  function check() {
    const value = select();
    const text = JSON.stringify([value, value === undefined]);
    if (text === seen) return;
    turn.abort();
    [seen, turn] = [text, new AbortController()];
    listener(value, turn.signal);
  }
  // Added first, so that it is told before those that its listener adds, and may remove them.
  watchers.add({ node, check, end: () => turn.abort() });
  check();
}

/** A node that holds what `draw` makes of what `select` gives. */
export function follow(select, draw) {
  const node = h("div.follows");
  watch(node, select, (value, signal) => refill(node, draw(value, signal)));
  return node;
}

/** Tells the watchers. Only a view that has changed something of its own needs to call it. */
export function redraw() {
  for (const watcher of watchers) {
    if (watcher.node.isConnected) watcher.check();
    else if (watchers.delete(watcher)) watcher.end();
  }
}

/** Chooses the version that `state.shown` describes: without a number, the one that serves. */
export function lookAt(model, version) {
  wanted = { model, version };
  state.shown = undefined;
  refresh();
}

/** Resolves when the state is no older than this call, or the attempt has failed. */
export async function refresh() {
  latest = ask();
  for (let awaited; awaited !== latest;) await (awaited = latest);
}

/** Sends a request that changes the server, and resolves once the views show what came of it. */
export async function change(method, path, options) {
  try {
    return await request(method, path, options);
  } finally {
    await refresh();
  }
}

async function ask() {
  clearTimeout(timer);
  asking.abort(); // or an older answer could come after a newer one
  const own = (asking = new AbortController()).signal;
  const signal = AbortSignal.any([own, AbortSignal.timeout(TIMEOUT_MS)]);
  const news = await get("dashboard/api/state", { query: wanted, signal }).then(
    (answer) => ({ ...answer, problem: null }),
    (error) => ({ problem: error.message }),
  );
  if (own.aborted) return;
  if (news.access && !news.access.scope && recall("key")) return keyRefused();
  const isBack = state.problem && !news.problem;
  Object.assign(state, news);
  timer = setTimeout(() => document.hidden || refresh(), state.ask_again_ms);
  redraw();
  if (isBack) dispatchEvent(new Event("serverback"));
}

document.addEventListener("visibilitychange", () => document.hidden || refresh());
