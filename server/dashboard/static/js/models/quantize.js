// Making a version's INT8 variant, and the report on each variant that it has.

import { access, get, modelPath, request, send, sleep } from "../kit/api.js";
import { action, ask, dropZone } from "../kit/controls.js";
import { fill, h } from "../kit/dom.js";
import { bytes, count, LANES, ms, number, percent, sentence } from "../kit/format.js";
import { badge, card, figure, meter, notice, table } from "../kit/panels.js";

const POLL_MS = 700;
const isUnderWay = (variant) => ["quantizing", "loading"].includes(variant.state);

/** The values of `precision` that a version serves, each with a label. */
export function precisionsOf(model) {
  const serving = Object.values(model.variants ?? {}).filter((variant) => variant.serves);
  return [
    ["", "As uploaded"],
    ...serving.map(({ precision }) => [precision, precision.toUpperCase()]),
  ];
}

export function quantizeCard(model, offer, signal) {
  const path = modelPath(model.name, model.version);
  const body = h("div.stack");
  let latest = 0;

  /** Shows the variants, and goes on doing so while one is being made. */
  async function follow(problem, known) {
    const turn = ++latest;
    try {
      const variants = Object.values((known ?? (await get(path, { signal }))).variants ?? {});
      if (turn !== latest) return;
      const isBusy = variants.some(isUnderWay);
      const failure = problem && notice("bad", problem.message);
      fill(body, variants.map(describe), failure, !isBusy && invitation(variants.length > 0));
      if (isBusy) sleep(POLL_MS).then(() => turn === latest && follow(problem));
    } catch (error) {
      const retry = action("button", "Try again", () => follow());
      fill(body, notice("bad", error.message), h("div", retry));
    }
  }

  async function start(files) {
    const form = new FormData();
    for (const file of files) form.append("samples", file);
    const show = (share) => fill(body, progress("Sending the samples", share));
    await send(`${path}/quantize`, { wait: "none" }, form, show).then(() => follow(), follow);
  }

  function invitation(hasVariant) {
    if (!access.mayChange) return !hasVariant && h("p.muted", "This version has no variant.");
    const kinds =
      (offer.takes_pictures && "Photos, a zip of them, or a .npz") ||
      (offer.takes_text && "A file with a text on each line, or a .npz") ||
      "A .npz or .npy";
    const title = `Drop samples here to quantize it${hasVariant ? " again" : " to INT8"}`;
    const hint = `${kinds}: 8 or more real inputs. They need no labels.`;
    return dropZone({ title, hint, multiple: true }, start);
  }

  function describe(variant) {
    const { precision, state, report } = variant;
    const name = precision.toUpperCase();
    const remove = async () => {
      await request("DELETE", `${path}/quantize`, { query: { precision } });
      await follow();
    };
    const confirm = () =>
      ask(
        { title: `Delete the ${name} variant?`, verb: "Delete", isDestructive: true, work: remove },
        h("p", `Requests that ask for precision=${precision} will fail.`),
      );
    const tools = isUnderWay(variant)
      ? access.mayChange && action("button", "Cancel", remove)
      : [
          access.isAdmin &&
            variant.serves &&
            action("button", "Download", () => download(precision)),
          access.mayChange && h("button.quiet", { onclick: confirm }, "Delete"),
        ];
    const auto = variant.used_by_auto ? ["used", "good"] : ["not used", "warning"];
    return [
      h(
        "div.row.apart",
        h(
          "div.row",
          h("h3", name),
          variant.serves && badge(`${auto[0]} by precision=auto`, auto[1]),
        ),
        h("div.row", tools),
      ),
      isUnderWay(variant) &&
        progress(variant.progress?.step ?? state, variant.progress?.share ?? 0),
      state === "failed" && notice("bad", h("strong", "Quantizing failed"), h("p", variant.reason)),
      variant.warnings?.length > 0 && notice("warning", variant.warnings.join(" ")),
      report && reportOn(report),
    ];
  }

  async function download(precision) {
    const href = URL.createObjectURL(
      await get(`${path}/file`, { query: { precision }, as: "blob" }),
    );
    h("a", { href, download: `${model.name}.${precision}.onnx` }).click();
    URL.revokeObjectURL(href);
  }

  follow(null, model);
  const about = "A cheaper variant of this version. The uploaded file stays as it is.";
  return card("Quantize", { about }, body);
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
  const byCosine = leastCosine != null;
  const speed = ([mode, { speedup, original_ms, ms: time }]) =>
    figure(`${LANES[mode]} lane`, `${number(speedup)}×`, `${ms(original_ms)} to ${ms(time)}`);
  const layer = ({ name, op, error, in_float }) => [
    h("code", name),
    op,
    byCosine ? error.toFixed(6) : percent(error),
    in_float ? "Kept in float" : "Quantized",
  ];
  const method = [
    `Judged on ${report.held_out} of ${count(report.samples, "sample")}.`,
    report.method && `Ranges by ${report.method}.`,
    report.layers > 0 && `${report.float_layers.length} of ${report.layers} layers stay in float.`,
  ];
  return [
    h(
      "div.figures.plain",
      agreement != null &&
        figure("Top-1 agreement", percent(agreement), floor != null && `floor ${percent(floor)}`),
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
