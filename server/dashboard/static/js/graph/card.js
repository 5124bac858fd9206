// A version's graph as the latency lane runs it, beside a search and the chosen layer's facts.

import { ownPath, request } from "../kit/api.js";
import { segmented } from "../kit/controls.js";
import { fill, h, svg } from "../kit/dom.js";
import { backend, count, ms, number, percent, shape, sum } from "../kit/format.js";
import { card, facts, load, meter } from "../kit/panels.js";
import { precisionsOf } from "../models/quantize.js";
import { follow, redraw, state } from "../store.js";
import { draw, nameOf, ownMs, titleOf, TONES } from "./drawing.js";
import { layOut } from "./layout.js";
import { viewport } from "./viewport.js";

const LISTED = 40;
const OVERLAPPED = "Counted in an earlier layer, which runs at the same time";
const HELP = "Graph. Arrow keys go from layer to layer, + and − zoom, and 0 shows it all.";

export function graphCard() {
  let [chosen, timings] = ["", 0];
  const precisions = () => precisionsOf(state.shown);
  const precision = () => (precisions().some(([value]) => value === chosen) ? chosen : "");
  function onPrecision(value) {
    chosen = value;
    redraw();
  }
  function timeAgain() {
    timings++;
    redraw();
  }

  let timed = 0;
  function measure(_, signal) {
    const query = { precision: precision(), again: timings > timed };
    const [holder, path] = [h("div.graph"), ownPath(state.shown, "graph")];
    const make = async () => explorer(await request("POST", path, { query, signal }));
    timed = timings;
    load(holder, make, "Timing each layer, at a low priority…");
    return holder;
  }
  const file = () => state.shown.variants?.[precision()]?.sha256;
  const body = follow(() => [precision(), file(), timings], measure);

  const tools = [
    follow(
      precisions,
      (all) => all.length > 1 && segmented("Precision", all, precision(), onPrecision),
    ),
    h("button", { onclick: timeAgain }, "Time again"),
  ];
  const about = "As the latency lane runs it. A box is the nodes that run as one.";
  return card("Graph", { about, tools }, body);
}

function explorer(graph) {
  const { layers } = graph;
  const totalMs = sum(layers.map((layer) => (layer.ms ?? 0) / (1 + (layer.shares_ms_with ?? 0))));
  const layout = layOut(layers, matchMedia("(max-width: 700px)").matches ? 0.8 : 1.7);
  const { boxes, edges } = draw(layers, layout);
  const scene = svg("g", edges, boxes);
  const frame = h(
    "div.frame",
    { tabindex: 0, role: "application", "aria-label": HELP },
    svg("svg", scene),
  );
  const view = viewport(frame, scene, layout, (target) => {
    const box = target.closest("[data-layer]");
    choose(box && Number(box.dataset.layer));
  });
  const places = { device: backend(graph.backend), host: "ONNX Runtime" };
  const search = h("input", {
    type: "search",
    placeholder: "Find a node or operator",
    "aria-label": "Find a node or operator",
  });
  const [details, list] = [h("div.stack", { "aria-live": "polite" }), h("div.found")];
  let [chosen, listed] = [null, []];

  function choose(index) {
    for (const parts of [boxes, edges]) {
      parts[chosen]?.classList.remove("chosen");
      parts[index]?.classList.add("chosen");
    }
    chosen = index;
    fill(details, index !== null && describe(layers[index], places, totalMs));
    if (index !== null) view.reveal(layout.centres[index]);
  }

  function find() {
    const wanted = plain(search.value);
    const texts = (layer) => [titleOf(layer), ...layer.nodes.flat()];
    const has = (layer) => texts(layer).some((text) => plain(text).includes(wanted));
    const found = [...layers.keys()].filter((i) => has(layers[i]));
    const matches = new Set(found);
    boxes.forEach((box, i) => box.classList.toggle("dimmed", !matches.has(i)));
    // A stage on the host has one time, which is listed under its first node.
    const isRepeat = (i) => layers[i].shares_ms_with && layers[i].ms === layers[i - 1].ms;
    const isSlow = (i) => !totalMs || (layers[i].ms > 0 && !isRepeat(i));
    listed = wanted ? found : found.filter(isSlow);
    listed.sort((a, b) => (layers[b].ms ?? 0) - (layers[a].ms ?? 0));
    const slowest = layers[listed[0]]?.ms || 1;
    const entries = listed.slice(0, LISTED).map((i) => entry(layers[i], slowest, () => choose(i)));
    const all = totalMs ? "Slowest layers" : "Layers";
    fill(list, h("h3", wanted ? `${count(found.length, "layer")} found` : all), entries);
  }

  const step = (by) => choose(Math.max(0, Math.min(layers.length - 1, (chosen ?? -1) + by)));
  const zooms = { "+": () => view.zoomBy(1.5), "-": () => view.zoomBy(1 / 1.5), 0: view.fit };
  const [next, previous] = [() => step(1), () => step(-1)];
  const keys = { ArrowDown: next, ArrowRight: next, ArrowUp: previous, ArrowLeft: previous };
  Object.assign(keys, zooms, { "=": zooms["+"], Escape: () => choose(null) });
  frame.addEventListener("keydown", (event) => {
    if (!keys[event.key] || event.ctrlKey || event.metaKey) return;
    event.preventDefault();
    keys[event.key]();
  });
  search.addEventListener("input", find);
  search.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || !listed.length) return;
    choose(listed[(listed.indexOf(chosen) + 1) % listed.length]);
    frame.scrollIntoView({ block: "nearest" });
  });
  new ResizeObserver(() => chosen === null && frame.clientWidth > 0 && view.fit()).observe(frame);
  find();

  const buttons = h(
    "div.row.zoom",
    h("button", { onclick: zooms["-"], "aria-label": "Zoom out" }, "−"),
    h("button", { onclick: zooms["+"], "aria-label": "Zoom in" }, "+"),
    h("button", { onclick: view.fit }, "Fit"),
  );
  return h(
    "div.stack",
    h("div.explorer", h("div.canvas", frame, buttons), h("aside", search, details, list)),
    footer(graph, places, totalMs),
  );
}

/** So that "conv+bn" finds "Conv + BN", and so does a title that was copied with its "…". */
const plain = (text) => text.toLowerCase().replace(/[\s…]/g, "");

function entry(layer, slowest, onclick) {
  const others = layer.shares_ms_with;
  return h(
    "button",
    { onclick },
    h("span", nameOf(layer), h("span.muted", ` ${titleOf(layer)}`)),
    h("b", ms(layer.ms), others > 0 && h("span.muted", ` for ${others + 1} nodes`)),
    meter([(layer.ms ?? 0) / slowest, TONES[layer.place]]),
  );
}

function describe(layer, places, totalMs) {
  const time = ownMs(layer);
  const stage = `${ms(layer.ms)}, with ${count(layer.shares_ms_with, "other node")}`;
  const node = ([op, name]) => h("div", `${op} `, h("code.muted", name));
  return [
    h("h3.tag", { class: TONES[layer.place] }, titleOf(layer)),
    facts(
      ["Runs on", places[layer.place]],
      ["Why there", layer.reason],
      ["Time", time > 0 && `${ms(time)}, ${percent(time / totalMs)} of a run`],
      ["Time", layer.shares_ms_with > 0 && stage],
      [
        "Time",
        layer.place === "device" &&
          time === 0 &&
          (layer.kernels ? OVERLAPPED : "None: it needs no kernel"),
      ],
      ["Speed", time > 0 && layer.flops > 0 && `${number(layer.flops / time / 1e6)} GFLOP/s`],
      ["Shape", layer.shape && shape(layer.shape)],
      [layer.nodes.length > 1 ? "Fused" : "Node", layer.nodes.map(node)],
      ["Kernels", layer.kernels?.map((kernel) => h("div", h("code", kernel)))],
    ),
  ];
}

function footer({ layers, folded_nodes: folded, backend: engine }, places, totalMs) {
  const isPlanned = engine !== "onnxruntime";
  const at = (place) => layers.filter((layer) => layer.place === place);
  const nodes = (place) => sum(at(place).map((layer) => layer.nodes.length));
  const tag = ([place, name]) =>
    at(place).length > 0 &&
    h(
      "span.tag",
      { class: TONES[place] },
      place === "host" && isPlanned ? `${name}, on the host` : name,
      h("b", `${count(nodes(place), "node")} in ${count(at(place).length, "layer")}`),
    );
  const notes = [
    totalMs
      ? `A stronger colour is slower: ${ms(totalMs)} in all, timed later than the costs above.`
      : "Its layers cannot be timed.",
    totalMs && !isPlanned && "Timed node by node on the CPU, without ONNX Runtime's own fusions.",
    folded > 0 && `Not shown: ${count(folded, "constant node")}.`,
  ];
  return h(
    "div.row.apart",
    h("div.legend", Object.entries(places).map(tag)),
    h("p.caption", notes.filter(Boolean).join(" ")),
  );
}
