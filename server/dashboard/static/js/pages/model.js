import { access, get, modelPath, ownPath } from "../kit/api.js";
import { copyable, select } from "../kit/controls.js";
import { h } from "../kit/dom.js";
import { date, shape } from "../kit/format.js";
import { badge, card, heading, load, loading, notice, stateBadge, table } from "../kit/panels.js";
import { graphCard } from "../graph/card.js";
import { costsCard, headline, lanesCard } from "../models/costs.js";
import { curlLine } from "../models/call.js";
import { exampleCall } from "../models/example.js";
import { quantizeCard } from "../models/quantize.js";
import { taskBadge } from "../models/task.js";
import { versions } from "../models/versions.js";

export async function modelPage({ name, version, signal, reload }) {
  let model = await get(modelPath(name, version), { signal });
  const offer = model.state === "ready" && (await get(ownPath(model, "offer"), { signal }));
  // A version that has not been loaded since the start is timed by that request.
  if (offer && !model.lanes) model = await get(modelPath(name, version), { signal });

  function onChange(shown) {
    const now = shown.find((each) => each.version === model.version);
    if (!shown.length) location.hash = "#/models";
    else if (now && now.state !== model.state) reload();
    else if (shown[0].versions.includes(model.version)) return;
    else if (version) location.hash = `#/models/${name}`;
    else reload();
  }
  const stored = h("div");
  load(stored, () => versions(name, signal, onChange));

  return [
    top(model, offer),
    offer ? details(model, offer, signal) : notServing(model),
    card("Versions and aliases", {}, stored),
  ];
}

function top(model, offer) {
  const { name, version } = model;
  const onchange = (event) => (location.hash = `#/models/${name}/${event.target.value}`);
  const options = model.versions.toReversed().map((each) => [each, `Version ${each}`]);
  return heading(
    [
      h("a.muted", { href: "#/models" }, "Models"),
      h("span.muted", "/"),
      name,
      stateBadge(model),
      offer && taskBadge(offer),
    ],
    `Uploaded ${date(model.created)} · SHA-256 ${model.sha256.slice(0, 12)}`,
    select(options, version, { onchange, "aria-label": "Version" }),
    access.isAdmin && h("a.button", { href: `#/overview/${name}` }, "Traffic"),
    model.state === "ready" &&
      h("a.button.primary", { href: `#/try/${name}/${version}` }, "Try it"),
  );
}

function notServing({ state, reason }) {
  if (state === "loading") return h("div.card", loading("This version is loading…"));
  if (state === "failed") return notice("bad", h("strong", "This version failed"), h("p", reason));
  return notice("advice", "This version is unloaded. Load it to see more.");
}

function details(model, offer, signal) {
  return [
    headline(model, offer),
    h("div.columns", costsCard(model), lanesCard(model)),
    access.isAdmin && graphCard(model, signal),
    h("div.columns", tensorsCard(model), curlCard(model, offer)),
    quantizeCard(model, offer, signal),
  ];
}

function tensorsCard({ inputs, outputs }) {
  const rows = (side, tensors) =>
    tensors.map((each) => [badge(side), h("code", each.name), each.datatype, shape(each.shape)]);
  const all = [...rows("in", inputs), ...rows("out", outputs)];
  return card("Inputs and outputs", {}, table(["Side", "Name", "Type", "Shape"], all));
}

function curlCard(model, offer) {
  const deadline_ms = offer.costs && Math.ceil(offer.costs.tight_below_ms / 50 + 1) * 50;
  const line = curlLine({ ...exampleCall(model, offer), query: { deadline_ms } });
  const about = "Leave the version out to follow the model's traffic rules.";
  return card("Call it", { about }, copyable(line));
}
