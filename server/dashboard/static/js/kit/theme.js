// Light or dark: as the system has it, unless the user has chosen the other.

import { h, svg } from "./dom.js";

const THEME = "duolane.theme";

export function themeButton() {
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
