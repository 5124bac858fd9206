// Fields that keep what is entered in a draft. Each has a `node` and a `value()`.

import { action, dropZone, field, saveFile, select, toast } from "../kit/controls.js";
import { fill, h, refill } from "../kit/dom.js";
import { bytes, sum } from "../kit/format.js";
import { checkBody } from "../models/limits.js";

export function fieldsOn(draft, send) {
  function text(label, initial, { rows = 3, hint, isCode } = {}) {
    const area = h(
      "textarea",
      {
        rows,
        spellcheck: "false",
        class: isCode && "code",
        "aria-label": label,
        oninput: () => (draft[label] = area.value),
        onkeydown: (event) => event.key === "Enter" && (event.ctrlKey || event.metaKey) && send(),
      },
      draft[label] ?? initial,
    );
    return { node: field(label, area, hint), value: () => area.value };
  }

  function lines(label, initial) {
    const { node, value } = text(label, initial.join("\n"), { rows: 5, hint: "One on each line." });
    const isWritten = (line) => line.trim();
    return { node, value: () => value().split("\n").filter(isWritten) };
  }

  function prompt(names) {
    const value = () => (names.includes(draft.prompt) ? draft.prompt : "");
    const options = [["", "The model's default"], ...names.map((name) => [name, name])];
    const onchange = (event) => (draft.prompt = event.target.value);
    const menu = select(options, value(), { onchange, "aria-label": "Prompt" });
    return { node: names.length > 0 && field("Prompt", menu), value };
  }

  /** Holds the latest `most` files, each as `name` and `bytes`. `sample` is one on offer. */
  function files(key, { title, accept, sample, most = 1 }) {
    const value = () => draft[key] ?? [];
    const list = h("ul.files");
    const tool = (label, onclick) => h("button.quiet", { type: "button", onclick }, label);
    const entry = (file) =>
      h(
        "li",
        h("span", file.name),
        h("small", bytes(file.bytes.byteLength)),
        // The lines to copy name it, and it is not on the user's disk.
        file.isSample && tool("Save", () => saveFile(file.name, file.bytes)),
        most > 1 && tool("Remove", () => keep(value().filter((each) => each !== file))),
      );
    function keep(kept) {
      draft[key] = kept;
      refill(list, kept.map(entry));
    }

    async function take(chosen, isSample) {
      checkBody(sum(chosen.slice(0, most).map((file) => file.size)));
      // Sent from the disk, it would come after its headers, and that wait counts as the request's.
      const read = async (file) => ({ name: file.name, bytes: await file.arrayBuffer(), isSample });
      const added = await Promise.all(chosen.slice(0, most).map(read));
      keep([...value(), ...added].slice(-most));
      send();
    }
    const hint = most > 1 ? `Up to ${most}. They are sent at once.` : "It is sent at once.";
    const zone = dropZone({ title, hint, accept, multiple: most > 1 }, (chosen) =>
      take(chosen).catch((error) => toast(error.message, "bad")),
    );
    const useSample = async () => take([new File([await sample.make()], sample.name)], true);
    fill(list, value().map(entry));
    const button = sample && h("div", action("button", sample.label, useSample));
    return { node: [zone, list, button], value };
  }

  return { text, lines, prompt, files };
}
