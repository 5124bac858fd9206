// Builds elements. A string child is always a text node, so no name can become markup.

import { noteFocus } from "./focus.js";

const SVG = "http://www.w3.org/2000/svg";

/** `h("a.button", { href, onclick }, "text", child)`. Null and false are left out. */
export function h(selector, ...rest) {
  return build((tag) => document.createElement(tag), selector, rest);
}

export function svg(selector, ...rest) {
  return build((tag) => document.createElementNS(SVG, tag), selector, rest);
}

/** Replaces the children of `node`. */
export function fill(node, ...children) {
  node.replaceChildren(...children.flat(Infinity).filter(isGiven));
  return node;
}

/** The same, and the keyboard's focus stays where it was. */
export function refill(node, ...children) {
  const restoreFocus = noteFocus(node);
  fill(node, children);
  restoreFocus();
}

/** As `fill`, for content without listeners. It changes only what differs, so less is redrawn. */
export function update(node, ...children) {
  align(node, [...fill(node.cloneNode(), children).childNodes]);
}

function align(parent, wanted) {
  while (parent.childNodes.length > wanted.length) parent.lastChild.remove();
  wanted.forEach((next, i) => {
    const old = parent.childNodes[i];
    if (!old) parent.append(next);
    else if (old.isEqualNode(next)) return;
    else if (!old.cloneNode().isEqualNode(next.cloneNode())) old.replaceWith(next);
    else align(old, [...next.childNodes]);
  });
}

const isGiven = (value) => value != null && value !== false;

function build(create, selector, rest) {
  const [tag, ...classes] = selector.split(".");
  const node = create(tag);
  if (classes.length) node.classList.add(...classes);
  const attributes = rest[0]?.constructor === Object ? rest.shift() : {};
  for (const [name, value] of Object.entries(attributes)) {
    if (!isGiven(value)) continue;
    if (name.startsWith("on")) node.addEventListener(name.slice(2), value);
    else if (name === "class") node.classList.add(value);
    else if (name === "style")
      Object.assign(node.style, value); // the attribute is not allowed
    else node.setAttribute(name, value === true ? "" : value);
  }
  return fill(node, rest);
}
