// The latest requests. The list holds still while it is pointed at or has the keyboard's focus.

import { segmented } from "../kit/controls.js";
import { h, refill } from "../kit/dom.js";
import { clock, ms, NONE } from "../kit/format.js";
import { card, empty, laneTag, table } from "../kit/panels.js";
import { noteChoices, place } from "../kit/place.js";
import { outcomeOf } from "./feed.js";
import { explain, outcomeBadge } from "./why.js";

const SHOWN = 10;
const COLUMNS = [
  "Time",
  "Model.wide",
  "Lane",
  "Reason.wide",
  "Batch.number.wide",
  "Took.number",
  "Deadline.number.wide",
  "Outcome",
];
const FILTERS = [
  ["", "All"],
  ["late", "Late"],
  ["failed", "Refused or failed"],
];

export function requests(feed) {
  const list = h("div.requests");
  const { outcome } = place().choices;
  let [wanted, drawn] = [FILTERS.some(([value]) => value === outcome) ? outcome : "", null];

  function draw() {
    const cases = feed.state.cases.filter((each) => !wanted || outcomeOf(each) === wanted);
    const shown = cases.slice(-SHOWN).reverse();
    const numbers = shown.map((each) => each.number).join();
    if (numbers === drawn) return;
    drawn = numbers;
    const none = empty("No such requests", "Requests appear here as they end.");
    refill(list, shown.length ? table(COLUMNS, shown.map(row)) : none);
  }

  feed.watch(() => list.matches(":hover, :has(:focus-visible)") || draw());
  const filter = segmented("Outcome", FILTERS, wanted, (value) => {
    wanted = value;
    noteChoices({ outcome: value });
    draw();
  });
  const about = "Choose one to see why it went where it did.";
  return card("Recent requests", { about, tools: filter }, list);
}

function row(request) {
  const { served } = request;
  return [
    h("button.link.covers", { onclick: () => explain([request]) }, clock(request.ended_ms)),
    request.model,
    served ? laneTag(served.mode) : NONE,
    served ? (served.reason ?? served.ended_by) : request.error.code,
    served?.batch_size ?? NONE,
    ms(served?.total_ms),
    ms(served?.deadline_ms || NaN),
    outcomeBadge(request),
  ];
}
