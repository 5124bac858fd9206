// Where the timeline's marks lie, and how they are painted.

export const ROW = 44;
const INSET = 8;

/** A mark for each span and each error in view, from left to right. */
export function layOut({ spans, cases }, rows, startMs, windowMs, widthPx) {
  const place = (from, to) => ({
    x: ((from - startMs) / windowMs) * widthPx,
    width: Math.max(1.5, ((to - from) / windowMs) * widthPx - 1),
  });
  const recent = cases.filter((each) => each.ended_ms > startMs);
  const runs = spans
    // The quarantine worker has a row only while it is up.
    .filter((span) => span.ended_ms > startMs && rows.some(({ worker }) => worker === span.worker))
    .map((span) => {
      const row = rows.findIndex(({ worker }) => worker === span.worker);
      const isIn = ({ run }) =>
        run?.worker === span.worker &&
        run.started_ms >= span.started_ms &&
        run.started_ms < span.ended_ms;
      const isStep = rows[row].generates;
      const hasStep = ({ model, served, ended_ms: endedMs }) =>
        model === span.model &&
        endedMs > span.started_ms &&
        endedMs - served?.decode_ms - served?.prefill_ms < span.ended_ms;
      const tone = span.failed ? "bad" : span.is_probe ? "faint" : rows[row].tone;
      return {
        ...place(span.started_ms, span.ended_ms),
        row,
        tone,
        span,
        isStep,
        cases: recent.filter(isStep ? hasStep : isIn),
      };
    });
  for (const mark of runs.filter(({ span }) => span.paused_ms > 0)) {
    mark.pauses = runs.filter(
      ({ row, span }) =>
        row !== mark.row &&
        rows[row].device === rows[mark.row].device &&
        span.started_ms < mark.span.ended_ms &&
        span.ended_ms > mark.span.started_ms,
    );
  }
  const errors = recent
    .filter((each) => each.error)
    .map((each) => {
      const { x } = place(each.ended_ms, each.ended_ms);
      return { x, width: 3, row: rows.length - 1, tone: "bad", cases: [each] };
    });
  return [...runs, ...errors].sort((a, b) => a.x - b.x);
}

export function paint(canvas, marks, chosen) {
  const style = getComputedStyle(canvas);
  const colours = {};
  const colour = (tone) => (colours[tone] ??= style.getPropertyValue(`--${tone}`));
  canvas.width = canvas.clientWidth * devicePixelRatio;
  canvas.height = canvas.clientHeight * devicePixelRatio;
  const pen = canvas.getContext("2d");
  pen.scale(devicePixelRatio, devicePixelRatio);
  pen.font = `600 11px ${style.fontFamily}`;
  pen.textBaseline = "middle";
  const box = (tone, ...rectangle) => {
    pen.fillStyle = colour(tone);
    pen.fillRect(...rectangle);
  };

  const height = ROW - 2 * INSET;
  for (let top = 0; top < canvas.clientHeight; top += ROW) {
    box("sunken", 0, top + INSET - 4, canvas.clientWidth, height + 8);
  }
  for (const { x, width, row, tone, span, cases, pauses = [] } of marks) {
    const top = row * ROW + INSET;
    box(tone, x, top, width, height);
    for (const pause of pauses) {
      const from = Math.max(x, pause.x);
      box("paused", from, top, Math.min(x + width, pause.x + pause.width + 1) - from, height);
    }
    if (cases.some((each) => each.served?.miss_cause)) {
      box("warning", x, top - 4, Math.max(width, 4), 7);
    }
    const room = Math.min(width, ...pauses.map((pause) => pause.x - x));
    if (span?.runs === 1 && span.requests > 1 && room > 7 * String(span.requests).length + 4) {
      pen.fillStyle = colour("surface");
      pen.fillText(span.requests, x + 3, top + height / 2 + 1);
    }
  }
  if (chosen) {
    pen.strokeStyle = colour("text");
    pen.lineWidth = 2;
    pen.strokeRect(chosen.x - 2, chosen.row * ROW + INSET - 2, chosen.width + 4, height + 4);
  }
}
