// A photo that was sent, with the boxes that were found in it.

import { h } from "../kit/dom.js";

const SHOWN_BOXES = 100;
const LABEL_ROOM = 0.08; // of the picture's height

export function picture({ name, bytes }, detections = []) {
  const image = h("img", { src: URL.createObjectURL(new Blob([bytes])), alt: name });
  const node = h("div.picture", image);
  image.addEventListener("error", () => node.remove()); // the server reads more formats
  image.addEventListener("load", () => {
    const shown = flattened(detections).slice(0, SHOWN_BOXES);
    node.append(...shown.map((found) => box(found, image)));
  });
  for (const type of ["load", "error"]) {
    image.addEventListener(type, () => URL.revokeObjectURL(image.src));
  }
  return node;
}

/** In a pipeline, a detection is called by the best class of its crop. */
export const nameOf = ({ label, classes }) => classes?.[0]?.label ?? label;

/** With those that a pipeline found within them. */
const flattened = (detections = []) =>
  detections.flatMap((found) => [found, ...flattened(found.detections)]);

function box(found, { naturalWidth, naturalHeight }) {
  const [label, corners] = [nameOf(found), found.box];
  // Some detectors give boxes that reach past the picture.
  const share = (pixels, i) =>
    Math.max(0, Math.min(1, pixels / (i % 2 ? naturalHeight : naturalWidth)));
  const [left, top, right, bottom] = corners.map(share);
  const style = {
    left: `${100 * left}%`,
    top: `${100 * top}%`,
    width: `${100 * (right - left)}%`,
    height: `${100 * (bottom - top)}%`,
  };
  return h("div.box", { style }, h("span", { class: top < LABEL_ROOM && "inside" }, label));
}
