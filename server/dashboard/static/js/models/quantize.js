// Making a version's INT8 variant, and the report on each variant that it has.

import { get, modelPath } from "../kit/api.js";
import { action, ask, dropZone, saveFile } from "../kit/controls.js";
import { h } from "../kit/dom.js";
import { bytes, count, LANES, ms, number, percent, sentence, sum } from "../kit/format.js";
import { badge, card, figure, meter, notice, table } from "../kit/panels.js";
import { change, follow, isAdmin, mayChange, redraw, state } from "../store.js";
import { checkUpload } from "./limits.js";

const isUnderWay = (variant) => ["quantizing", "loading"].includes(variant.state);

/** The values of `precision` that a version serves, each with a label. */
export function precisionsOf(model) {
  const serving = Object.values(model.variants ?? {}).filter((variant) => variant.serves);
  return [
    ["", "As uploaded"],
    ...serving.map(({ precision }) => [precision, precision.toUpperCase()]),
  ];
}

export function quantizeCard() {
  const model = state.shown;
  const sending = { share: null, problem: null };
  function note(share, problem) {
    Object.assign(sending, { share, problem });
    redraw();
  }

  async function start(files) {
    const body = files.length ? new FormData() : undefined;
    for (const file of files) body.append("samples", file);
    const options = { query: { wait: "none" }, body, undone: "The model was not quantized." };
    try {
      checkUpload(sum(files.map((file) => file.size)));
      note(0);
      await change("POST", quantizePath(model), { ...options, onProgress: (share) => note(share) });
      note(null);
    } catch (error) {
      note(null, error.message);
    }
  }

  const variants = () => Object.values(state.shown.variants ?? {});
  const body = h(
    "div.stack",
    follow(variants, (all) => all.map((variant) => describe(model, variant))),
    follow(
      () => [sending, variants().some(isUnderWay), precisionsOf(state.shown).length > 1],
      ([{ share, problem }, isBusy, hasVariant]) => [
        problem && notice("bad", problem),
        !isBusy &&
          (share === null
            ? invitation(model.offer, hasVariant, start)
            : progress("Sending the samples", share)),
      ],
    ),
  );
  const about = "A cheaper variant of this version. The uploaded file stays as it is.";
  return card("Quantize", { about }, body);
}

const quantizePath = ({ name, version }) => `${modelPath(name, version)}/quantize`;

function invitation(offer, hasVariant, start) {
  if (!mayChange()) return !hasVariant && h("p.muted", "This version has no variant.");
  if (offer.generates) {
    const title = "Drop texts here to give it 8-bit weights, and judge them on those";
    const hint = "A file with a text on each line. Without one, a short built-in text is used.";
    const onclick = () => start([]);
    return [
      dropZone({ title, hint, multiple: true }, start),
      h("div.row", h("button", { onclick }, `Quantize${hasVariant ? " again" : ""} without texts`)),
    ];
  }
  const kinds =
    (offer.takes_pictures && "Photos, a zip of them, or a .npz") ||
    (offer.takes_text && "A file with a text on each line, or a .npz") ||
    "A .npz or .npy";
  const title = `Drop samples here to quantize it${hasVariant ? " again" : " to INT8"}`;
  const hint = [
    `${kinds}: 8 or more real inputs. They need no labels.`,
    hasVariant && " If that succeeds, it replaces the INT8 variant.",
  ];
  return dropZone({ title, hint, multiple: true }, start);
}

function describe(model, variant) {
  const { precision, state: status, report } = variant;
  const auto = variant.used_by_auto ? ["used", "good"] : ["not used", "warning"];
  return [
    h(
      "div.row.apart",
      { "data-key": precision },
      h(
        "div.row",
        h("h3", precision.toUpperCase()),
        variant.serves && badge(`${auto[0]} by precision=auto`, auto[1]),
      ),
      h("div.row", buttons(model, variant)),
    ),
    isUnderWay(variant) && progress(variant.progress?.step ?? status, variant.progress?.share ?? 0),
    status === "failed" &&
      notice(
        "bad",
        h("strong", "Quantizing failed"),
        h("p", variant.reason, variant.serves && " The earlier variant still serves."),
      ),
    variant.warnings?.length > 0 && notice("warning", variant.warnings.join(" ")),
    report && reportOn(report),
  ];
}

function buttons(model, { precision, state: status, progress: job, serves, report }) {
  const query = { precision };
  // A job has a route of its own, so that a late Cancel cannot reach the variant.
  const endJob = () =>
    change("DELETE", `${quantizePath(model)}/job`, { query, undone: "The job was not cancelled." });
  const remove = () =>
    change("DELETE", quantizePath(model), { query, undone: "The variant was not deleted." });
  const title = `Delete the ${precision.toUpperCase()} variant?`;
  const confirm = () =>
    ask(
      { title, verb: "Delete", isDestructive: true, work: remove },
      h("p", `Requests that ask for precision=${precision} will fail.`),
    );
  async function download() {
    const file = await get(`${modelPath(model.name, model.version)}/file`, { query, as: "blob" });
    saveFile(`${model.name}.${precision}.onnx`, file);
  }
  if (job) return mayChange() && action("button", "Cancel", endJob);
  return [
    isAdmin() && serves && action("button", "Download", download),
    mayChange() && [
      // A stored variant that fails to load has no job to dismiss.
      status === "failed" && (serves || !report) && action("button.quiet", "Dismiss", endJob),
      report && h("button.quiet", { onclick: confirm }, "Delete"),
    ],
  ];
}

const progress = (step, share) =>
  h(
    "div.gauge",
    { role: "progressbar", "aria-label": step, "aria-valuenow": Math.round(100 * share) },
    h("div.row.apart", h("span.muted", `${sentence(step)}…`), h("strong", percent(share))),
    meter([share, "neutral"]),
  );

function reportOn(report) {
  const { top1_agreement: agreement, min_agreement: floor, max_error: ceiling } = report;
  const { cosine, min_cosine: leastCosine } = report;
  const { skipped_count: skipped, skipped_files: skippedNames } = report;
  const { perplexity, original_perplexity: originalPerplexity } = report;
  const texts = report.built_in_text ? "Duolane's built-in English text" : "your texts";
  const agreeing = report.tokens ? "Next-token agreement" : "Top-1 agreement";
  const byCosine = leastCosine != null;
  const speed = ([mode, { speedup, original_ms, ms: time }]) =>
    figure(
      report.tokens ? "Each token" : `${LANES[mode]} lane`,
      `${number(speedup)}×`,
      `${ms(original_ms)} to ${ms(time)}`,
    );
  const layer = ({ name, op, error, in_float }) => [
    h("code", name),
    op,
    byCosine ? error.toFixed(6) : percent(error),
    in_float ? "Kept in float" : "Quantized",
  ];
  const method = [
    report.tokens
      ? `Judged on ${count(report.tokens, "token")} of ${texts}.`
      : `Judged on ${report.held_out} of ${count(report.samples, "sample")}.`,
    skipped > 0 && `Passed over ${count(skipped, "other file")}: ${skippedNames.join(", ")}.`,
    report.method && `Ranges by ${report.method}.`,
    report.layers > 0 && `${report.float_layers.length} of ${report.layers} layers stay in float.`,
  ];
  return [
    h(
      "div.figures.plain",
      agreement != null &&
        figure(agreeing, percent(agreement), floor != null && `floor ${percent(floor)}`),
      perplexity != null &&
        figure("Perplexity", perplexity.toFixed(2), `from ${originalPerplexity?.toFixed(2)}`),
      cosine != null && figure("Cosine", cosine.toFixed(4), byCosine && `floor ${leastCosine}`),
      figure(
        "Output error",
        percent(report.output_error),
        ceiling != null && `limit ${percent(ceiling)}`,
      ),
      Object.entries(report.speed ?? {}).map(speed),
      figure("Size", bytes(report.size_bytes), `from ${bytes(report.original_size_bytes)}`),
    ),
    h("p.muted", method.filter(Boolean).join(" ")),
    report.worst_layers?.length > 0 &&
      table(
        [
          "Layers that hurt most",
          "Operator.wide",
          byCosine ? "Cosine lost.number" : "Error.number",
          "Result",
        ],
        report.worst_layers.map(layer),
      ),
  ];
}
