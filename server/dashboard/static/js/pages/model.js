import { copyable, select } from "../kit/controls.js";
import { h } from "../kit/dom.js";
import { date, shape } from "../kit/format.js";
import { badge, card, heading, stateBadge, table } from "../kit/panels.js";
import { graphCard } from "../graph/card.js";
import { stepsCard } from "../graph/pipeline.js";
import { curlLine } from "../models/call.js";
import { costsCard, headline, lanesCard } from "../models/costs.js";
import { exampleCall } from "../models/example.js";
import { generationHeadline } from "../models/generation.js";
import { quantizeCard } from "../models/quantize.js";
import { shardsCard } from "../models/shards.js";
import { whileReady, whileStored } from "../models/shown.js";
import { taskBadge } from "../models/task.js";
import { trafficNow } from "../models/traffic.js";
import { versions } from "../models/versions.js";
import { follow, isAdmin, modelNamed, state, versionOf } from "../store.js";

export function modelPage({ name, version }) {
  // It stays while one version takes another's place, since its buttons are what cause that.
  const stored = follow(
    () => Boolean(modelNamed(name)),
    (exists) => exists && card("Versions and aliases", {}, versions(name)),
  );
  return [
    top(name, version),
    whileStored("models", { name, version }, () => whileReady(details)),
    stored,
  ];
}

function top(name, wanted) {
  // Only what it shows, or the menu would be drawn anew, and so close, whenever a cost drifts.
  function standing() {
    const model = modelNamed(name);
    if (!model || state.shown === null) return null;
    const version = state.shown?.version ?? (wanted ? Number(wanted) : model.version);
    const { sha256, offer } = state.shown ?? {};
    return { version, rollout: model.rollout, sha256, offer: offer && { ...offer, costs: null } };
  }
  const onchange = (event) => (location.hash = `#/models/${name}/${event.target.value}`);
  function draw({ version, rollout, sha256, offer }) {
    const own = versionOf(name, version);
    const options = rollout.versions.map((each) => [each.version, `Version ${each.version}`]);
    const about = [
      own && `Uploaded ${date(own.created)}`,
      sha256 && `SHA-256 ${sha256.slice(0, 12)}`,
      trafficNow(rollout),
    ];
    return heading(
      [
        h("a.muted", { href: "#/models" }, "Models"),
        h("span.muted", "/"),
        name,
        own && stateBadge(own),
        offer && taskBadge(offer),
      ],
      about.filter(Boolean).join(" · "),
      select(options.reverse(), version, { onchange, "aria-label": "Version" }),
      isAdmin() && h("a.button", { href: `#/overview/${name}` }, "Traffic"),
      own?.state === "ready" &&
        h("a.button.primary", { href: `#/try/${name}/${version}` }, "Try it"),
    );
  }
  return follow(standing, (found) => found && draw(found));
}

function details() {
  if (state.shown.steps) return [stepsCard(), h("div.columns", tensorsCard(state.shown), curlCard())];
  const shards = follow(
    () => state.shown.shards,
    (found) => found && shardsCard(found),
  );
  if (!state.shown.lanes) {
    const generation = follow(() => state.shown.generation, generationHeadline);
    return [generation, shards, curlCard(), quantizeCard()];
  }
  const lanes = () => [state.shown.lanes, state.shown.batching];
  const times = ({ latency, throughput } = state.shown.lanes) => [
    latency.ms,
    throughput.ms_by_batch,
  ];
  return [
    follow(
      () => [state.shown.offer, state.shown.generation, times()],
      ([offer, generation]) =>
        generation ? generationHeadline(generation) : headline(state.shown, offer),
    ),
    state.shown.generation &&
      h("p.caption", "The lanes and costs below are those of plain tensor requests."),
    shards,
    h(
      "div.columns",
      follow(times, () => costsCard(state.shown)),
      follow(lanes, () => lanesCard(state.shown)),
    ),
    isAdmin() && graphCard(),
    h("div.columns", tensorsCard(state.shown), curlCard()),
    quantizeCard(),
  ];
}

function tensorsCard({ inputs, outputs }) {
  const rows = (side, tensors) =>
    tensors.map((each) => [badge(side), h("code", each.name), each.datatype, shape(each.shape)]);
  const all = [...rows("in", inputs), ...rows("out", outputs)];
  return card("Inputs and outputs", {}, table(["Side", "Name", "Type", "Shape"], all));
}

function curlCard() {
  function line() {
    const { offer } = state.shown;
    const costs = offer.generates ? null : offer.costs; // which are not those of a generation
    const deadline_ms = costs && Math.ceil(costs.tight_below_ms / 50 + 1) * 50;
    return curlLine({ ...exampleCall(state.shown, offer), query: { deadline_ms } });
  }
  const about = "Leave the version out to follow the model's traffic rules.";
  return card("Call it", { about }, follow(line, copyable));
}
