// A model's versions and aliases, who gets the traffic, and the buttons that change that.

import { h } from "../kit/dom.js";
import { date, NONE, percent } from "../kit/format.js";
import { badge, meter, stateBadge, table } from "../kit/panels.js";
import { follow, mayChange, modelNamed, redraw } from "../store.js";
import * as changes from "./changes.js";
import { DEFAULT, inWords } from "./traffic.js";

const NEWEST_SHOWN = 10;
const COLUMNS = ["Version", "State", "Uploaded.wide", "Traffic", ".number"];

const button = (selector, label, onclick) => h(selector, { onclick }, label);

export function versions(name) {
  let limit = NEWEST_SHOWN;
  function showOlder() {
    limit += 5 * NEWEST_SHOWN;
    redraw();
  }
  function draw([rollout]) {
    const isInUse = (each) => each.traffic > 0 || each.aliases.length > 0;
    const shown = rollout.versions.toReversed().filter((each, i) => i < limit || isInUse(each));
    const older = rollout.versions.length - shown.length;
    return h(
      "div.stack",
      { "data-key": "versions" },
      table(
        COLUMNS,
        shown.map((each) => row(name, each, rollout)),
      ),
      Object.entries(rollout.aliases).map(([alias, rule]) => aliasLine(name, alias, rule)),
      h(
        "div.row",
        older > 0 && button("button", `Show older (${older})`, showOlder),
        mayChange() && modelButtons(name, rollout),
      ),
    );
  }
  return follow(() => [modelNamed(name).rollout, limit], draw);
}

const isLoaded = ({ state }) => state === "ready" || state === "loading";

function row(name, each, { versions }) {
  const { version, state, traffic } = each;
  const isOlder = versions.some((other) => other.traffic > 0 && other.version > version);
  const verb = isOlder ? "Roll back" : "Promote";
  const buttons = [
    state === "ready" &&
      traffic < 1 &&
      button("button", verb, () => changes.giveAllTraffic(name, version, verb)),
    !isLoaded(each) && button("button", "Load", () => changes.loadVersion(name, version)),
    versions.length > 1 && [
      isLoaded(each) &&
        button("button.quiet", "Unload", () => changes.unloadVersion(name, version)),
      button("button.quiet", "Delete", () => changes.deleteVersion(name, version)),
    ],
  ];
  return [
    h("a", { href: `#/models/${name}/${version}` }, `Version ${version}`),
    h("div.row", { title: each.reason }, stateBadge(each), each.staged && badge("staged")),
    date(each.created),
    traffic ? h("div.share", meter([traffic, "neutral"]), percent(traffic)) : NONE,
    mayChange() && h("div.row.end", buttons),
  ];
}

function aliasLine(name, alias, { weights, traffic }) {
  const idle = Object.keys(weights).filter((version) => weights[version] && !traffic[version]);
  const sentences = [
    inWords(traffic),
    ...idle.map((version) => `Version ${version} has a weight, but is not ready`),
    alias === DEFAULT && "A new upload gets no traffic while this alias is set",
  ];
  return h(
    "div.row.apart.alias",
    { "data-key": `alias ${alias}` },
    h("p", h("code", alias), h("span.muted", ` ${sentences.filter(Boolean).join(". ")}.`)),
    mayChange() &&
      h(
        "div.row",
        button("button.quiet", "Edit", () => changes.editAlias(name, alias)),
        button("button.quiet", "Remove", () => changes.removeAlias(name, alias)),
      ),
  );
}

const modelButtons = (name, { versions }) => [
  versions.length > 1 && button("button", "Split traffic", () => changes.editAlias(name, DEFAULT)),
  button("button", "Add an alias", () => changes.editAlias(name)),
  h(
    "div.row.last",
    versions.some(isLoaded) &&
      button("button.quiet", "Unload model", () => changes.unloadModel(name)),
    button("button.quiet.risky", "Delete model", () => changes.deleteModel(name)),
  ),
];
