import { access, get, modelPath } from "../kit/api.js";
import { action, segmented, select, toast } from "../kit/controls.js";
import { fill, h, update } from "../kit/dom.js";
import { clock } from "../kit/format.js";
import { empty, heading, notice } from "../kit/panels.js";
import { BURST_ABOUT, sendBurst } from "../live/burst.js";
import * as charts from "../live/charts.js";
import { Feed } from "../live/feed.js";
import { divide, lastSeconds } from "../live/period.js";
import { requests } from "../live/requests.js";
import { timeline } from "../live/timeline.js";

const WINDOWS = [1, 5, 15].map((minutes) => [minutes * 60, `${minutes} min`]);
const POINTS = 60;
const MOST_OUTAGES = 10;

let windowS = 60;

export async function overviewPage({ name, signal }) {
  if (!access.isAdmin) {
    const models = h("a.button", { href: "#/models" }, "See the models");
    return empty("The overview needs an admin key", "It shows other callers' requests.", models);
  }
  const feed = await new Feed(name, signal).start();
  const summary = charts.headline();
  const { rates, deadlines, times, queues, batchSizes, devices } = charts;
  const panels = [rates(), deadlines(), times(), queues(), batchSizes(), devices()];

  function draw() {
    const { state } = feed;
    const points = divide(state, windowS, POINTS);
    const ticks = [points[0], points[POINTS / 2], points.at(-1)].map((each) => clock(each.endedMs));
    const whole = lastSeconds(state, windowS);
    for (const panel of [summary, ...panels]) panel.show({ state, points, ticks, whole });
  }
  feed.watch(draw);

  const period = segmented("Period", WINDOWS, windowS, (value) => {
    windowS = value;
    draw();
  });
  return [
    heading("Overview", null, modelFilter(feed, name), period, pauseButton(feed)),
    advice(feed, name),
    outages(feed),
    summary.node,
    timeline(feed, signal, h("a.button.quiet", { href: `#/try/${name ?? ""}` }, "Send a burst…")),
    h(
      "div.columns.three",
      panels.map((panel) => panel.node),
    ),
    requests(feed),
  ];
}

function modelFilter(feed, chosen = "") {
  const holder = h("div");
  const onchange = (event) => (location.hash = `#/overview/${event.target.value}`);
  let listed;
  feed.watch(({ models }) => {
    if (models.join() === listed) return;
    listed = models.join();
    const names = [...new Set([...models, chosen])].filter(Boolean);
    const options = [["", "All models"], ...names.map((name) => [name, name])];
    fill(holder, select(options, chosen, { onchange, "aria-label": "Model" }));
  });
  return holder;
}

function pauseButton(feed) {
  const button = h("button.pulse", { title: "Pause or resume" });
  function draw() {
    const [text, tone] = feed.problem ? ["Offline", "bad"] : ["Live", "good"];
    button.ariaPressed = feed.isPaused;
    button.className = `pulse tag ${feed.isPaused ? "faint" : tone}`;
    update(button, feed.isPaused ? "Paused" : text);
  }
  button.addEventListener("click", () => {
    feed.setPaused(!feed.isPaused);
    draw();
  });
  feed.watch(draw);
  return button;
}

/** Requests to such a model end before they are counted, so no figure shows them. */
function outages(feed) {
  const holder = h("div");
  const line = ([name, state]) =>
    h(
      "p",
      h("a", { href: `#/models/${name}` }, h("strong", name)),
      ` is not serving: ${state}. Its requests get a 503, which the figures below leave out.`,
    );
  feed.watch(({ down }) => {
    const models = Object.entries(down);
    const tone = models.every(([, state]) => state === "loading") ? "warning" : "bad";
    update(holder, models.length > 0 && notice(tone, models.slice(0, MOST_OUTAGES).map(line)));
  });
  return holder;
}

/** What to do about a server that is out of reach, has no model, or has had no request. */
function advice(feed, name) {
  const holder = h("div");
  async function burst() {
    const { models, down } = feed.state;
    const chosen = name || (models.find((each) => !Object.hasOwn(down, each)) ?? models[0]);
    toast(await sendBurst(await get(modelPath(chosen))));
  }
  const say = (title, text, button) =>
    notice("advice", h("div", h("strong", title), h("p.muted", text)), button);
  const notices = {
    offline: () => notice("bad", `${feed.problem.message} Showing what came last, and retrying.`),
    bare: () =>
      say(
        "No models yet",
        "Upload an ONNX file, and its requests will show here.",
        h("a.button.primary", { href: "#/models" }, "Go to Models"),
      ),
    quiet: () =>
      say("No requests yet", BURST_ABOUT, action("button.primary", "Send a burst", burst)),
  };
  let shown;
  feed.watch(({ models, cases }) => {
    const kind = feed.problem ? "offline" : !cases.length && (models.length ? "quiet" : "bare");
    if (kind !== shown) fill(holder, notices[kind]?.());
    shown = kind;
  });
  return holder;
}
