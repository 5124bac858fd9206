// Asks for a key if one is needed, and shows the page that the address names.

import { access, checkAccess, setKey } from "./kit/api.js";
import { fill, h, svg } from "./kit/dom.js";
import { empty, load } from "./kit/panels.js";
import { keyPage } from "./pages/key.js";
import { modelPage } from "./pages/model.js";
import { modelsPage } from "./pages/models.js";
import { overviewPage } from "./pages/overview.js";
import { tryPage } from "./pages/try.js";

const THEME = "duolane.theme";
const main = document.querySelector("main");
const forget = h("button.quiet", { hidden: true, onclick: forgetKey }, "Forget key");
let leaving = new AbortController();

/** Addresses are `#/section/name/version`. A page stops its work when `signal` says so. */
async function show() {
  leaving.abort();
  leaving = new AbortController();
  const { signal } = leaving;
  for (const dialog of document.querySelectorAll("dialog")) dialog.close();
  const page = h("div.page");
  fill(main, page);
  await load(page, async () => {
    await checkAccess();
    signal.throwIfAborted();
    const hasKey = ["admin", "infer"].includes(access.scope);
    forget.hidden = !(access.keys && hasKey);
    const [, section, name, version] = location.hash.split("/");
    const chosen = section || (access.isAdmin ? "overview" : "models");
    mark(hasKey && chosen, name);
    return hasKey ? content(chosen, { name, version, signal, reload: show }) : keyPage(show);
  });
  page.querySelector("[data-focus]")?.focus();
}

function content(section, place) {
  if (section === "overview") return overviewPage(place);
  if (section === "models") return place.name ? modelPage(place) : modelsPage(place);
  if (section === "try") return tryPage(place);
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

function forgetKey() {
  setKey(null);
  location.reload(); // nothing that the key has seen may stay in the page
}

function themeButton() {
  const root = document.documentElement;
  const system = matchMedia("(prefers-color-scheme: dark)");
  const apply = () => {
    root.dataset.theme = localStorage.getItem(THEME) ?? (system.matches ? "dark" : "light");
    dispatchEvent(new Event("themechange"));
  };
  function onclick() {
    const wanted = root.dataset.theme === "dark" ? "light" : "dark";
    if (system.matches === (wanted === "dark")) localStorage.removeItem(THEME);
    else localStorage.setItem(THEME, wanted);
    apply();
  }
  system.addEventListener("change", apply);
  apply();
  const icon = svg(
    "svg.icon",
    { viewBox: "0 0 16 16", "aria-hidden": "true" },
    svg("circle", { cx: 8, cy: 8, r: 6.5, fill: "none" }),
    svg("path", { d: "M8 1.5a6.5 6.5 0 0 1 0 13z" }),
  );
  return h("button.quiet", { "aria-label": "Switch between light and dark", onclick }, icon);
}

document.getElementById("tools").append(forget, themeButton());
addEventListener("keyrefused", forgetKey);
addEventListener("hashchange", () => {
  main.focus({ preventScroll: true });
  scrollTo(0, 0);
  show();
});
// A file that misses a drop zone would replace the page.
for (const type of ["dragover", "drop"]) {
  addEventListener(type, (event) => {
    if (event.dataTransfer.types.includes("Files")) event.preventDefault();
  });
}
show();
