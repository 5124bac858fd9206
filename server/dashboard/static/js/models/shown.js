// The version that a page is about, through all that can become of it while the page is open.

import { get, ownPath } from "../kit/api.js";
import { h } from "../kit/dom.js";
import { empty, load, loading, notice } from "../kit/panels.js";
import { follow, modelNamed, refresh, state } from "../store.js";

/** Draws anew when the address comes to stand for another version, or for none. */
export function whileStored(section, { name, version }, draw) {
  const select = () => {
    if (!modelNamed(name)) return "no model";
    if (state.shown === undefined) return "unknown";
    return state.shown?.version ?? "no version";
  };
  const missing = (title, href, label) =>
    h(
      "div.card",
      { role: "alert" },
      empty(title, "It may have been deleted.", h("a.button", { href }, label)),
    );
  return follow(select, (found) => {
    if (found === "unknown") return loading();
    if (found === "no model")
      return missing(`There is no model ${name}`, "#/models", "See the models");
    if (found !== "no version") return draw();
    return missing(`${name} has no version ${version}`, `#/${section}/${name}`, `Go to ${name}`);
  });
}

/** Draws once the version is ready and has been timed, and until then says why not. */
export function whileReady(draw) {
  const select = () => {
    const { state: status, reason, offer } = state.shown;
    return { status, reason, isTimed: Boolean(offer) };
  };
  return follow(select, ({ status, reason, isTimed }, signal) => {
    if (status === "ready" && reason)
      return notice("bad", h("strong", "This pipeline cannot run"), h("p", reason));
    if (status === "ready") return isTimed ? draw(signal) : wake(signal);
    if (status === "loading") return h("div.card", loading("This version is loading…"));
    if (status === "failed")
      return notice("bad", h("strong", "This version failed"), h("p", reason));
    return notice("advice", "This version is unloaded, so it takes no requests.");
  });
}

/** A version that has not been in memory since the server started has no costs until it is. */
function wake(signal) {
  const [node, path] = [h("div.card"), ownPath(state.shown, "offer")];
  load(node, () => get(path, { signal }).then(refresh), "Bringing this version into memory…");
  return node;
}
