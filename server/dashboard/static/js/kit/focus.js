// Keeps the keyboard's focus when what had it is drawn anew.
//
// A control is known by its label, and by the `data-key` of each element that it lies in.

const CONTROLS = "a[href], button, input, select, textarea, [tabindex]";

function pathOf(control) {
  const path = [`${control.localName} ${labelOf(control)}`];
  for (let node = control.parentElement; node; node = node.parentElement) {
    if (node.dataset.key) path.unshift(node.dataset.key);
  }
  return path;
}

const labelOf = (control) =>
  control.dataset.key ?? control.ariaLabel ?? (control.labels?.[0] ?? control).textContent;

/**
 * Gives a function that puts the focus back if it has been lost: on the same control within
 * `root`, or else on the first one of the row or card that it was in.
 */
export function noteFocus(root) {
  const control = document.activeElement;
  if (control === root || !root.contains(control)) return () => {};
  const wanted = pathOf(control);
  function likeness(other) {
    const path = pathOf(other);
    const differs = wanted.findIndex((key, i) => key !== path[i]);
    return differs < 0 ? wanted.length : differs;
  }
  return () => {
    if (document.activeElement !== document.body) return;
    let [best, most] = [null, 0];
    for (const other of root.querySelectorAll(CONTROLS)) {
      if (likeness(other) > most) [best, most] = [other, likeness(other)];
    }
    best?.focus({ preventScroll: true });
  };
}
