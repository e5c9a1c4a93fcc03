// Turns the server's drawing into elements of this page.

import { svg } from "../lib/dom.js";

// Only geometry and text are copied: the style sheet gives the colours, and nothing can run.
const ELEMENTS = new Set(["g", "path", "polygon", "polyline", "ellipse", "text"]);
const ATTRIBUTES = [
  "class",
  "transform",
  "d",
  "points",
  "x",
  "y",
  "cx",
  "cy",
  "rx",
  "ry",
  "text-anchor",
  "font-size",
  "font-weight",
];

export function pictureOf({ documentElement: root }) {
  const { width, height } = root.viewBox.baseVal;
  return { element: svg("g", copyChildren(root)), width, height };
}

const copyChildren = (parent) =>
  [...parent.children].filter(({ localName }) => ELEMENTS.has(localName)).map(copy);

function copy(original) {
  const attributes = Object.fromEntries(
    ATTRIBUTES.map((name) => [name, original.getAttribute(name)]),
  );
  // Not `id`, which would repeat with two stages side by side.
  attributes["data-id"] = original.id || null;
  const content = original.localName === "text" ? original.textContent : copyChildren(original);
  return svg(original.localName, attributes, content);
}
