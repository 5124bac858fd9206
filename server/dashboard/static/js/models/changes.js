// Changes to a model's versions and aliases. Each first says what it will do to the traffic.

import { modelPath } from "../kit/api.js";
import { ask, field, toast } from "../kit/controls.js";
import { h } from "../kit/dom.js";
import { count, percent, sum } from "../kit/format.js";
import { place } from "../kit/place.js";
import { change, follow, modelNamed, state, versionOf } from "../store.js";
import { DEFAULT, inWords, trafficAfter, trafficNow } from "./traffic.js";

export const NAME_PATTERN = "[A-Za-z0-9][A-Za-z0-9._\\-]{0,127}";

const FOR_GOOD = "This cannot be undone.";

const aliasPath = (name, alias) => `${modelPath(name)}/aliases/${encodeURIComponent(alias)}`;

/**
 * `explain` gives sentences from the model's rollout, and again if that changes while the question
 * is open. `send` is the request's method, path and options.
 */
function confirm(name, { explain, send, done, onDone, ...question }) {
  async function work() {
    await change(...send);
    toast(done);
    onDone?.();
  }
  const words = () => {
    const rollout = modelNamed(name)?.rollout;
    return rollout ? explain(rollout).filter(Boolean).join(" ") : `${name} has been deleted.`;
  };
  ask(
    { ...question, work },
    follow(words, (text) => h("p", text)),
  );
}

export function giveAllTraffic(name, version, verb) {
  const options = { body: JSON.stringify({ version }), undone: "The traffic was not moved." };
  confirm(name, {
    title: `Send all traffic of ${name} to version ${version}?`,
    verb,
    explain: (rollout) => [
      trafficNow(rollout),
      versionOf(name, version)?.staged && `Version ${version} will no longer be staged.`,
      "This sets the alias default, which keeps the traffic from newer uploads too.",
    ],
    send: ["PUT", aliasPath(name, DEFAULT), options],
    done: `Version ${version} gets all the traffic.`,
  });
}

export function loadVersion(name, version) {
  function explain(rollout) {
    const split = rollout.aliases[DEFAULT];
    const isNewest = rollout.next_in_line.every((other) => other < version);
    const takesAll = !split && isNewest && !versionOf(name, version)?.staged;
    return [
      trafficNow(rollout),
      takesAll && `Version ${version} will then take all the traffic.`,
      split?.weights[version] > 0 && `Version ${version} will then get its share of it again.`,
    ];
  }
  confirm(name, {
    title: `Load version ${version} of ${name}?`,
    verb: "Load",
    explain,
    send: ["POST", `${modelPath(name, version)}/load`, { undone: "The version was not loaded." }],
    done: `Version ${version} is loaded.`,
  });
}

/** What becomes of the traffic if a version stops serving. */
function withdrawing(name, version, rollout) {
  const { traffic, aliases = [] } = versionOf(name, version) ?? {};
  if (aliases.length) return [`The alias ${aliases[0]} names it. Edit or remove that first.`];
  if (!traffic) return ["Only requests that name this version will fail."];
  return [`It gets ${percent(traffic)} of the traffic.`, trafficAfter(rollout, version)];
}

export function unloadVersion(name, version) {
  const undone = "The version was not unloaded.";
  confirm(name, {
    title: `Unload version ${version} of ${name}?`,
    verb: "Unload",
    explain: (rollout) => [...withdrawing(name, version, rollout), "Its files stay stored."],
    send: ["POST", `${modelPath(name, version)}/unload`, { undone }],
    done: `Version ${version} is unloaded.`,
  });
}

export function unloadModel(name) {
  confirm(name, {
    title: `Unload ${name}?`,
    verb: "Unload",
    isDestructive: true,
    explain: () => [
      "All requests to it will fail until a version is loaded. Its files stay stored.",
    ],
    send: ["POST", `${modelPath(name)}/unload`, { undone: "The model was not unloaded." }],
    done: `${name} is unloaded.`,
  });
}

export function deleteVersion(name, version) {
  confirm(name, {
    title: `Delete version ${version} of ${name}?`,
    verb: "Delete",
    isDestructive: true,
    explain: (rollout) => [...withdrawing(name, version, rollout), FOR_GOOD],
    send: ["DELETE", modelPath(name, version), { undone: "The version was not deleted." }],
    done: `Version ${version} is deleted.`,
    onDone: () => place().version === `${version}` && location.replace(`#/models/${name}`),
  });
}

export function deleteModel(name) {
  const loading = () => state.uploads.filter((u) => u.name === name && u.state === "loading").length;
  confirm(name, {
    title: `Delete ${name}?`,
    verb: "Delete",
    isDestructive: true,
    explain: ({ versions }) => [
      `Its ${count(versions.length, "version")} will go, and requests to it will fail.`,
      loading() > 0 && `So will ${count(loading(), "upload")} still loading.`,
      FOR_GOOD,
    ],
    send: ["DELETE", modelPath(name), { undone: "The model was not deleted." }],
    done: `${name} is deleted.`,
    onDone: () => place().name === name && location.replace("#/models"),
  });
}

export function removeAlias(name, alias) {
  confirm(name, {
    title: `Remove the alias ${alias}?`,
    verb: "Remove",
    isDestructive: true,
    explain: (rollout) =>
      alias === DEFAULT
        ? [trafficNow(rollout), trafficAfter(rollout)]
        : ["Requests that name it will fail."],
    send: ["DELETE", aliasPath(name, alias), { undone: "The alias was not removed." }],
    done: `The alias ${alias} is removed.`,
  });
}

/** Without an `alias`, it adds one. */
export function editAlias(name, alias) {
  const { rollout, version: serving } = modelNamed(name);
  const old = rollout.aliases[alias]?.weights ?? { [serving]: 1 };
  const listed = rollout.versions.filter((v) => v.state === "ready" || v.version in old).reverse();
  const weight = ({ version, state }) => {
    const value = Number(((100 * (old[version] ?? 0)) / sum(Object.values(old))).toPrecision(6));
    const input = h("input", { type: "number", name: version, value, min: 0, step: "any" });
    return h("label.weight", `Version ${version}`, state !== "ready" && ` (${state})`, input);
  };

  async function work(form) {
    const given = listed.map(({ version }) => [version, Number(form.get(version))]);
    const weights = Object.fromEntries(given.filter(([, value]) => value > 0));
    if (!Object.keys(weights).length)
      throw new Error("Give at least one version a weight above 0.");
    const chosen = alias ?? form.get("alias");
    const isTaken =
      chosen === DEFAULT || Object.hasOwn(modelNamed(name)?.rollout.aliases ?? {}, chosen);
    const hasMoved = alias && routing(modelNamed(name)?.rollout, alias) !== routing(rollout, alias);
    if ((!alias && isTaken) || hasMoved || unstagedBy(name, chosen, weights))
      return moveAlias(name, chosen, weights);
    // Someone else may add it at this moment, and then it is not moved either.
    await change(...settingAlias(name, chosen, weights, Boolean(alias)));
    toast(`The alias ${chosen} is set.`);
  }
  const about =
    alias === DEFAULT
      ? "Requests that name no version are shared out by these weights. A small one makes a canary."
      : "Requests that name the alias are shared out by these weights.";
  const title = alias === DEFAULT ? "Split traffic" : alias ? `Edit ${alias}` : "Add an alias";
  ask(
    { title, verb: "Save", work },
    !alias && field("Alias", h("input", { name: "alias", required: true, pattern: NAME_PATTERN })),
    h("p.muted", about),
    listed.map(weight),
  );
}

/** Changes whenever the alias comes to send its requests elsewhere. */
const routing = (rollout, alias) =>
  rollout && JSON.stringify([rollout.aliases[alias], alias === DEFAULT && trafficNow(rollout)]);

/** The staged version, if any, that these weights would promote. */
function unstagedBy(name, alias, weights) {
  const [only, ...others] = Object.keys(weights).map(Number);
  return alias === DEFAULT && !others.length && versionOf(name, only)?.staged && only;
}

function moveAlias(name, alias, weights) {
  const total = sum(Object.values(weights));
  const shares = Object.fromEntries(Object.entries(weights).map(([v, n]) => [v, n / total]));
  const now = ({ traffic } = {}) =>
    `The alias ${alias} exists, and sends ${inWords(traffic ?? {}) || "nothing anywhere"}.`;
  confirm(name, {
    title: `Move the alias ${alias}?`,
    verb: "Move",
    explain: (rollout) => [
      alias === DEFAULT ? trafficNow(rollout) : now(rollout.aliases[alias]),
      `It would send ${inWords(shares)}.`,
      unstagedBy(name, alias, weights) &&
        `Version ${unstagedBy(name, alias, weights)} will no longer be staged.`,
    ],
    send: settingAlias(name, alias, weights, true),
    done: `The alias ${alias} is set.`,
  });
}

const settingAlias = (name, alias, weights, replace) => [
  "PUT",
  aliasPath(name, alias),
  { query: { replace }, body: JSON.stringify({ weights }), undone: "The alias was not set." },
];
