// Asks for a key if one is needed, and shows the page that the address names.

import { fill, h } from "./kit/dom.js";
import { noteFocus } from "./kit/focus.js";
import { empty, loading, notice } from "./kit/panels.js";
import { place } from "./kit/place.js";
import { recall, startOver } from "./kit/tab.js";
import { themeButton } from "./kit/theme.js";
import { followUploads } from "./models/uploads.js";
import { keyPage } from "./pages/key.js";
import { modelPage } from "./pages/model.js";
import { modelsPage } from "./pages/models.js";
import { overviewPage } from "./pages/overview.js";
import { tryPage } from "./pages/try.js";
import { follow, isAdmin, lookAt, redraw, refresh, state, watch } from "./store.js";

const main = document.querySelector("main");
const forget = h("button.quiet", { hidden: true, onclick: () => startOver() }, "Forget key");
let leaving = new AbortController();
let isLetIn = false;

/** A page stops its work when `signal` says so. */
function show() {
  leaving.abort();
  leaving = new AbortController();
  for (const dialog of document.querySelectorAll("dialog")) dialog.close();
  if (!state.access) return fill(main, loading());

  isLetIn = ["admin", "infer"].includes(state.access.scope);
  const where = { ...place(), signal: leaving.signal };
  where.section ||= isAdmin() ? "overview" : "models";
  forget.hidden = !(state.access.keys && isLetIn);
  mark(isLetIn && where.section, where.name);
  lookAt(where.name, where.version);

  // A menu of models or versions changes the address, and must stay under the keyboard.
  const restoreFocus = document.activeElement.matches("select") && noteFocus(main);
  const page = h("div.page", { "data-key": where.section }, isLetIn ? content(where) : keyPage());
  fill(main, page);
  redraw(); // which ends the old page's watchers
  if (restoreFocus) restoreFocus();
  else (page.querySelector("[data-focus]") ?? main).focus({ preventScroll: true });
}

function content(where) {
  if (where.section === "overview") return overviewPage(where);
  if (where.section === "models") return where.name ? modelPage(where) : modelsPage();
  if (where.section === "try") return tryPage(where);
  return empty("There is no such page", "", h("a.button", { href: "#/" }, "Go to the start"));
}

function mark(section, name) {
  document.title = "Duolane";
  for (const link of document.querySelectorAll(".top nav a")) {
    const isCurrent = link.hash === `#/${section}`;
    link.ariaCurrent = isCurrent ? "page" : null;
    if (isCurrent) document.title = `${name || link.textContent} · Duolane`;
  }
}

function onAccess() {
  // What was shown under other rights may be more than these allow.
  if (isLetIn) startOver({ key: recall("key") });
  else show();
}

function outage(problem) {
  const stale = state.access && " What is shown may be out of date.";
  return problem && notice("bad", problem, " Trying again.", stale);
}

document.getElementById("tools").append(forget, themeButton());
document.getElementById("outage").append(follow(() => state.problem, outage));
watch(main, () => state.access, onAccess);
followUploads(main);
addEventListener("hashchange", () => {
  scrollTo(0, 0);
  show();
});
// The browser keeps a page for its Back button, and the key may be forgotten before it returns.
addEventListener("pagehide", () => (document.body.hidden = true));
addEventListener("pageshow", (event) => event.persisted && location.reload());
// A file that misses a drop zone would replace the page.
for (const type of ["dragover", "drop"]) {
  addEventListener(type, (event) => {
    if (event.dataTransfer.types.includes("Files")) event.preventDefault();
  });
}
refresh();
