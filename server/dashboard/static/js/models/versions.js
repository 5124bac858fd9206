// A model's versions and aliases: who gets the traffic, and changing that.

import { access, get, modelPath, request } from "../kit/api.js";
import { action, ask, field, toast } from "../kit/controls.js";
import { h, refill } from "../kit/dom.js";
import { count, date, NONE, percent, sum } from "../kit/format.js";
import { badge, meter, stateBadge, table } from "../kit/panels.js";
import { NAME_PATTERN } from "./upload.js";

const DEFAULT = "default";
const NEWEST_SHOWN = 10;
const POLL_MS = 1000;
const COLUMNS = ["Version", "State", "Uploaded.wide", "Traffic", ".number"];

const weightsOf = (alias) => alias.weights ?? { [alias.version]: 1 };
const shareOf = (weights, version) => (weights[version] ?? 0) / sum(Object.values(weights));

/** After each change, `onChange` gets the versions listed: none if the model is gone. */
export async function versions(name, signal, onChange) {
  const node = h("div.stack");
  const aliasPath = (alias) => `${modelPath(name)}/aliases/${encodeURIComponent(alias)}`;
  let [serving, aliases, shown, limit, timer] = [null, {}, [], NEWEST_SHOWN, null];

  async function refresh() {
    const read = (path) => get(path, { signal });
    [serving, aliases] = await Promise.all(
      [modelPath(name), `${modelPath(name)}/aliases`].map(read),
    );
    const named = Object.values(aliases).flatMap((alias) => Object.keys(weightsOf(alias)));
    const newestFirst = serving.versions
      .toReversed()
      .filter(
        (number, i) => i < limit || number === serving.version || named.includes(`${number}`),
      );
    shown = await Promise.all(newestFirst.map((version) => read(modelPath(name, version))));
    refill(node, table(COLUMNS, shown.map(row)), Object.keys(aliases).map(aliasLine), footer());
    clearTimeout(timer);
    if (shown.some((model) => model.state === "loading")) timer = setTimeout(follow, POLL_MS);
  }

  async function follow() {
    if (!node.isConnected) return;
    await refresh().catch(() => {}); // the list stays as it was
    if (!signal.aborted) onChange(shown);
  }

  async function change(method, path, value, message) {
    await request(method, path, { body: value && JSON.stringify(value) });
    toast(message);
    await refresh();
    onChange(shown);
  }

  function row(model) {
    const { version } = model;
    const path = modelPath(name, version);
    const weights = aliases[DEFAULT] ? weightsOf(aliases[DEFAULT]) : { [serving.version]: 1 };
    const gets = model.state === "ready" && (aliases[DEFAULT] || !model.staged);
    const share = gets ? shareOf(weights, version) : 0;
    const steer = () =>
      change("PUT", aliasPath(DEFAULT), { version }, `Version ${version} gets all the traffic.`);
    const revive = () => change("POST", `${path}/load`, null, `Version ${version} is loaded.`);
    const verb = version < Math.max(...Object.keys(weights)) ? "Roll back" : "Promote";
    return [
      h("a", { href: `#/models/${name}/${version}` }, `Version ${version}`),
      h("div.row", { title: model.reason }, stateBadge(model), model.staged && badge("staged")),
      date(model.created),
      share ? h("div.share", meter([share, "neutral"]), percent(share)) : NONE,
      access.mayChange &&
        h(
          "div.row.end",
          model.state === "ready" && share < 1 && action("button", verb, steer),
          ["unloaded", "failed"].includes(model.state) && action("button", "Load", revive),
          serving.versions.length > 1 &&
            h("button.quiet", { onclick: () => deleteVersion(version, share) }, "Delete"),
        ),
    ];
  }

  function aliasLine(alias) {
    const weights = weightsOf(aliases[alias]);
    const parts = Object.keys(weights).map(
      (v) => `${percent(shareOf(weights, v))} to version ${v}`,
    );
    const remove = () => change("DELETE", aliasPath(alias), null, `The alias ${alias} is removed.`);
    const pinned = alias === DEFAULT && ". A new upload gets no traffic while this alias is set.";
    const edit = { onclick: () => editAlias(alias), "data-key": alias };
    return h(
      "div.row.apart.alias",
      h("p", h("code", alias), h("span.muted", " ", parts.join(", "), pinned)),
      access.mayChange &&
        h("div.row", h("button.quiet", edit, "Edit"), action("button.quiet", "Remove", remove)),
    );
  }

  function footer() {
    const older = serving.versions.length - shown.length;
    function more() {
      limit += 5 * NEWEST_SHOWN;
      return refresh();
    }
    const button = (selector, label, onclick) => h(selector, { onclick, "data-key": label }, label);
    return h(
      "div.row",
      older > 0 && action("button", `Show older (${older})`, more),
      access.mayChange && [
        shown.length > 1 && button("button", "Split traffic", () => editAlias(DEFAULT)),
        button("button", "Add an alias", () => editAlias()),
        button("button.quiet.risky.last", "Delete model", deleteModel),
      ],
    );
  }

  function editAlias(alias) {
    const old = aliases[alias] ? weightsOf(aliases[alias]) : { [serving.version]: 1 };
    const ready = shown.filter((model) => model.state === "ready").map((model) => model.version);
    const listed = [...new Set([...ready, ...Object.keys(old).map(Number)])];
    const weight = (version) => {
      const value = Number((100 * shareOf(old, version)).toPrecision(6));
      const input = h("input", { type: "number", name: version, value, min: 0, step: "any" });
      return h(
        "label.weight",
        `Version ${version}`,
        !ready.includes(version) && " (not ready)",
        input,
      );
    };
    function work(form) {
      const given = listed.map((version) => [version, Number(form.get(version))]);
      const weights = Object.fromEntries(given.filter(([, value]) => value > 0));
      const chosen = alias ?? form.get("alias");
      return change("PUT", aliasPath(chosen), { weights }, `The alias ${chosen} is set.`);
    }
    const about =
      alias === DEFAULT
        ? "Requests that name no version are shared out by these weights. A small one makes a canary."
        : "Requests that name the alias are shared out by these weights.";
    const title = alias === DEFAULT ? "Split traffic" : alias ? `Edit ${alias}` : "Add an alias";
    ask(
      { title, verb: "Save", work },
      !alias &&
        field("Alias", h("input", { name: "alias", required: true, pattern: NAME_PATTERN })),
      h("p.muted", about),
      listed.map(weight),
    );
  }

  function deleteVersion(version, share) {
    const work = () =>
      change("DELETE", modelPath(name, version), null, `Version ${version} is deleted.`);
    ask(
      { title: `Delete version ${version} of ${name}?`, verb: "Delete", isDestructive: true, work },
      h("p", share > 0 && `It gets ${percent(share)} of the traffic. `, "This cannot be undone."),
    );
  }

  function deleteModel() {
    async function work() {
      await request("DELETE", modelPath(name));
      toast(`${name} is deleted.`);
      onChange([]);
    }
    const stored = count(serving.versions.length, "version");
    ask(
      { title: `Delete ${name}?`, verb: "Delete", isDestructive: true, work },
      h("p", `Its ${stored} will go, and requests to it will fail. This cannot be undone.`),
    );
  }

  await refresh();
  return node;
}
