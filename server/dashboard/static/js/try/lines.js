import { copyable, segmented } from "../kit/controls.js";
import { fill, h } from "../kit/dom.js";
import { card } from "../kit/panels.js";
import { curlLine, pythonLines } from "../models/call.js";

const WRITERS = { curl: curlLine, Python: pythonLines };

/** The lines that send `call` from elsewhere. Their language is kept in `draft.language`. */
export function sameRequest(call, draft, about) {
  const code = h("div");
  function write(chosen) {
    draft.language = chosen;
    fill(code, copyable(WRITERS[chosen](call)));
  }
  write(draft.language ?? "curl");
  const options = Object.keys(WRITERS).map((name) => [name, name]);
  const tools = segmented("Language", options, draft.language, write);
  return card("The same request", { about, tools }, code);
}
