// Buttons, choices, dialogs and drop zones.

import { fill, h } from "./dom.js";
import { noteFocus } from "./focus.js";
import { notice } from "./panels.js";

let groups = 0;

export function toast(text, tone) {
  const node = h("div.toast", { class: tone }, text);
  document.getElementById("toasts").append(node);
  setTimeout(() => node.remove(), tone === "bad" ? 10_000 : 5000);
}

/** A button that is busy while its `work` runs, and says so if that fails. */
export function action(selector, label, work, attributes = {}) {
  const button = h(selector, { type: "button", ...attributes }, label);
  button.addEventListener("click", async () => {
    if (button.ariaBusy) return;
    button.ariaBusy = "true";
    try {
      await work();
    } catch (error) {
      toast(error.message, "bad");
    } finally {
      button.ariaBusy = null;
    }
  });
  return button;
}

export const field = (label, control, hint) =>
  h("label.field", h("span", label), control, hint && h("small", hint));

export const checkbox = (label, attributes) =>
  h("label.check", h("input", { type: "checkbox", ...attributes }), label);

/** Options are `[value, label]`. */
export const select = (options, chosen, attributes) =>
  h(
    "select",
    attributes,
    options.map(([value, label]) => h("option", { value, selected: value === chosen }, label)),
  );

export function segmented(title, options, chosen, onChange) {
  const name = `group-${groups++}`;
  const choice = ([value, label]) => {
    const onchange = () => onChange(value);
    const input = h("input.unseen", { type: "radio", name, checked: value === chosen, onchange });
    return h("label", input, label);
  };
  const attributes = { role: "radiogroup", "aria-label": title, "data-key": title };
  return h("div.segmented", attributes, options.map(choice));
}

export function dialog(selector, title, ...body) {
  // The browser gives the focus back by itself, unless the opener has been drawn anew meanwhile.
  const restoreFocus = noteFocus(document.querySelector("main"));
  const node = h(
    selector,
    {
      "aria-label": title,
      onclose() {
        node.remove();
        restoreFocus();
      },
      onmousedown: (event) => event.target === node && node.close(), // the backdrop
    },
    h(
      "div.stack",
      h(
        "header",
        h("h2", title),
        h("button.quiet", { "aria-label": "Close", onclick: () => node.close() }, "✕"),
      ),
      body,
    ),
  );
  document.body.append(node);
  node.showModal();
  return node;
}

/** A form in a dialog. It stays open, with the reason, if `work` fails. */
export function ask({ title, verb, isDestructive, work }, ...body) {
  const problem = h("div");
  const submit = h("button", { class: isDestructive ? "danger" : "primary" }, verb);
  const cancel = h("button", { type: "button", onclick: () => node.close() }, "Cancel");
  async function onsubmit(event) {
    event.preventDefault();
    if (submit.ariaBusy) return;
    submit.ariaBusy = "true";
    try {
      await work(new FormData(event.target));
      node.close();
    } catch (error) {
      fill(problem, notice("bad", error.message));
      submit.ariaBusy = null;
    }
  }
  const form = h("form.stack", { onsubmit }, body, problem, h("div.row.end", cancel, submit));
  const node = dialog("dialog", title, form);
  (form.querySelector("input:not([readonly])") ?? cancel).focus();
}

export function dropZone({ title, hint, accept, multiple }, onFiles) {
  const take = (files) => files.length && onFiles([...files]);
  const input = h("input.unseen", { type: "file", accept, multiple });
  input.addEventListener("change", () => {
    take(input.files);
    input.value = ""; // so that the same file can be chosen again
  });
  const zone = h("label.drop", input, h("strong", title), h("span.muted", hint));
  for (const type of ["dragover", "dragleave", "drop"]) {
    zone.addEventListener(type, (event) => {
      event.preventDefault();
      zone.classList.toggle("over", type === "dragover");
      if (type === "drop") take(event.dataTransfer.files);
    });
  }
  return zone;
}

export function saveFile(name, content) {
  const href = URL.createObjectURL(new Blob([content]));
  h("a", { href, download: name }).click();
  URL.revokeObjectURL(href);
}

export function copyable(text) {
  const code = h("code", text);
  async function copy() {
    getSelection().selectAllChildren(code);
    // There is no clipboard object on plain HTTP, except on localhost.
    if (navigator.clipboard) await navigator.clipboard.writeText(text);
    else if (!document.execCommand("copy")) throw new Error("Copy the selected text by hand.");
    toast("Copied.");
  }
  return h("div.copyable", h("pre", code), action("button", "Copy", copy));
}
