// What pages are made of: cards, tables, and their empty, loading and failed states.

import { fill, h } from "./dom.js";
import { LANES } from "./format.js";

export const heading = (title, about, ...tools) =>
  h("div.heading", h("div", h("h1", title), about && h("p.muted", about)), h("div.row", tools));

export const card = (title, { about, tools }, ...body) =>
  h(
    "section.card",
    { "aria-label": title, "data-key": title },
    h(
      "header",
      h("div", h("h2", title), about && h("p.muted", about)),
      tools && h("div.row", tools),
    ),
    body,
  );

export const badge = (text, tone) => h("span.badge", { class: tone }, text);
export const laneTag = (mode) => h("span.tag", { class: mode }, LANES[mode]);

const STATE_TONES = { ready: "good", loading: "warning", failed: "bad" };

export const stateBadge = (model) =>
  model.state === "ready" && model.in_memory === false
    ? badge("loads on demand")
    : badge(model.state, STATE_TONES[model.state]);

export const figure = (label, value, note, tone) =>
  h("div.figure", h("span.muted", label), h("strong", { class: tone }, value), h("small", note));

/** Pairs of a term and its value. A pair without a value is left out. */
export const facts = (...pairs) =>
  h(
    "dl.facts",
    pairs.map(([term, value]) => (value || value === 0) && [h("dt", term), h("dd", value)]),
  );

/** A column is its title, with classes after dots: "Took.number.wide" is not on phones. */
export function table(columns, rows) {
  const parts = columns.map((column) => column.split("."));
  const cells = (tag, values) => values.map((v, i) => h([tag, ...parts[i].slice(1)].join("."), v));
  const titles = parts.map(([title]) => title || h("span.unseen", "Actions"));
  const body = rows.map((row) => h("tr", { "data-key": row[0]?.textContent }, cells("td", row)));
  return h("div.scrolls", h("table", h("thead", h("tr", cells("th", titles))), h("tbody", body)));
}

/** Parts are `[share, tone]`. */
export const meter = (...parts) =>
  h(
    "div.meter",
    parts.map(([share, tone]) => h("i", { class: tone, style: { width: `${100 * share}%` } })),
  );

export const empty = (title, advice, ...actions) =>
  h("div.state", h("h3", title), h("p.muted", advice), actions.length > 0 && h("div.row", actions));

export const loading = (text = "Loading…") =>
  h("div.state", { role: "status" }, h("i.spinner"), h("p.muted", text));

export const notice = (tone, ...content) =>
  h("div.notice", { class: tone, role: tone === "bad" && "alert" }, content);

/** Fills `node` with what `make` gives, or with why it failed and a way to try again. */
export async function load(node, make, text) {
  fill(node, loading(text));
  try {
    fill(node, await make());
  } catch (error) {
    if (error.name === "AbortError") return;
    if (error.status === undefined) reportError(error); // a bug, not an answer
    const retry = h("button", { onclick: () => load(node, make, text) }, "Try again");
    addEventListener("serverback", () => retry.isConnected && retry.click(), { once: true });
    fill(
      node,
      h("div", { role: "alert" }, empty("This could not be loaded", error.message, retry)),
    );
  }
}
