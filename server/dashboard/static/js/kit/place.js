// The page's address: `#/section/name/version?choice=value`.

import { address } from "./api.js";

export function place() {
  const [path, query] = location.hash.split("?");
  const [, section, name, version] = path.split("/");
  return { section, name, version, choices: Object.fromEntries(new URLSearchParams(query)) };
}

/** Notes choices in the address without leaving the page. A null one is left out. */
export function noteChoices(choices) {
  const path = location.hash.split("?")[0] || "#/";
  history.replaceState(null, "", address(path, { ...place().choices, ...choices }));
}
