import { address } from "../kit/api.js";
import { action, segmented, select, toast } from "../kit/controls.js";
import { h, update } from "../kit/dom.js";
import { clock } from "../kit/format.js";
import { empty, heading, load, notice } from "../kit/panels.js";
import { noteChoices, place } from "../kit/place.js";
import { BURST_ABOUT, sendBurst } from "../live/burst.js";
import * as charts from "../live/charts.js";
import { Feed } from "../live/feed.js";
import { divide, lastSeconds } from "../live/period.js";
import { requests } from "../live/requests.js";
import { timeline } from "../live/timeline.js";
import { follow, isAdmin, modelNamed, state } from "../store.js";

const WINDOWS = [1, 5, 15].map((minutes) => [minutes * 60, `${minutes} min`]);
const POINTS = 60;
const MOST_OUTAGES = 10;

function periodS() {
  const wanted = Number(place().choices.period);
  return (WINDOWS.find(([seconds]) => seconds === wanted) ?? WINDOWS[0])[0];
}

export function overviewPage({ name, choices, signal }) {
  if (!isAdmin()) {
    const models = h("a.button", { href: "#/models" }, "See the models");
    return empty("The overview needs an admin key", "It shows other callers' requests.", models);
  }
  const feed = new Feed(name, signal);
  feed.isPaused = choices.paused === "true";
  const period = segmented("Period", WINDOWS, periodS(), (seconds) => {
    noteChoices({ period: seconds });
    feed.announce();
  });
  const figures = h("div.page");
  load(figures, async () => panels(await feed.start(), name, signal));
  return [
    heading("Overview", null, modelFilter(name), period, pauseButton(feed)),
    outages(name),
    figures,
  ];
}

function panels(feed, name, signal) {
  const summary = charts.headline();
  const { rates, deadlines, times, queues, batchSizes, devices } = charts;
  const all = [rates(), deadlines(), times(), queues(), batchSizes(), devices()];
  feed.watch((report) => {
    const points = divide(report, periodS(), POINTS);
    const ticks = [points[0], points[POINTS / 2], points.at(-1)].map((each) => clock(each.endedMs));
    const whole = lastSeconds(report, periodS());
    for (const panel of [summary, ...all]) panel.show({ state: report, points, ticks, whole });
  });
  return [
    firstSteps(feed, name),
    summary.node,
    timeline(feed, signal, h("a.button.quiet", { href: `#/try/${name ?? ""}` }, "Send a burst…")),
    h(
      "div.columns.three",
      all.map((panel) => panel.node),
    ),
    requests(feed),
  ];
}

function modelFilter(chosen = "") {
  function onchange(event) {
    location.hash = address(`#/overview/${event.target.value}`, place().choices);
  }
  const names = () => [...new Set([...state.models.map((model) => model.name), chosen])];
  return follow(names, (all) => {
    const options = [["", "All models"], ...all.filter(Boolean).map((name) => [name, name])];
    return select(options, chosen, { onchange, "aria-label": "Model" });
  });
}

function pauseButton(feed) {
  function onclick() {
    feed.setPaused(!feed.isPaused);
    noteChoices({ paused: feed.isPaused || null });
    draw();
  }
  const button = h("button.pulse", { title: "Pause or resume", onclick });
  function draw() {
    const [text, tone] = feed.problem ? ["Offline", "bad"] : ["Live", "good"];
    button.ariaPressed = feed.isPaused;
    button.className = `pulse tag ${feed.isPaused ? "faint" : tone}`;
    update(button, feed.isPaused ? "Paused" : text);
  }
  feed.watch(draw);
  return button;
}

function outages(chosen) {
  const isDown = ({ name, traffic }) => !traffic && (!chosen || name === chosen);
  const why = (model) => (model.state === "ready" ? "staged" : model.state);
  const select = () =>
    chosen && !modelNamed(chosen)
      ? null
      : state.models.filter(isDown).map((model) => [model.name, why(model)]);
  const line = ([name, reason]) =>
    h(
      "p",
      h("a", { href: `#/models/${name}` }, h("strong", name)),
      ` is not serving: ${reason}. Requests that name no version get a 503.`,
    );
  return follow(select, (down) => {
    if (!down) return notice("bad", `There is no model ${chosen}. It may have been deleted.`);
    const isPassing = down.every(([, reason]) => ["loading", "staged"].includes(reason));
    const lines = down.slice(0, MOST_OUTAGES).map(line);
    return lines.length > 0 && notice(isPassing ? "warning" : "bad", lines);
  });
}

/** What to do about a server that has no model, or has had no request. */
function firstSteps(feed, name) {
  const serving = () => state.models.find((each) => each.traffic && (!name || each.name === name));
  const burst = async () => toast(await sendBurst(serving()));
  const say = (title, text, button) =>
    notice("advice", h("div", h("strong", title), h("p.muted", text)), button);
  const notices = {
    bare: () =>
      say(
        "No models yet",
        "Upload an ONNX file, and its requests will show here.",
        h("a.button.primary", { href: "#/models" }, "Go to Models"),
      ),
    quiet: () =>
      say("No requests yet", BURST_ABOUT, action("button.primary", "Send a burst", burst)),
  };
  const kind = () => (state.models.length ? serving() && "quiet" : "bare");
  return follow(
    () => !feed.state.cases.length && kind(),
    (chosen) => notices[chosen]?.(),
  );
}
