// Builds elements. Strings always become text, so nothing from a model is ever read as markup.

/** `h("a.button.primary", { href, onclick }, "text", child)`. The attributes may be left out. */
export function h(selector, ...rest) {
  const [tag, ...classes] = selector.split(".");
  return build(document.createElement(tag || "div"), classes, rest);
}

export function svg(selector, ...rest) {
  const [tag, ...classes] = selector.split(".");
  return build(document.createElementNS("http://www.w3.org/2000/svg", tag), classes, rest);
}

/** Replace the children. Lists are flattened; null, undefined, false and "" are left out. */
export function fill(element, ...children) {
  const isShown = (child) => child || child === 0;
  element.replaceChildren(...children.flat(Infinity).filter(isShown));
  return element;
}

/** A `fill` for polled data: it leaves focus and selection alone unless the data has changed. */
export function redrawer(element, draw) {
  let drawn;
  return (data) => {
    const text = JSON.stringify(data);
    if (text === drawn) return;
    drawn = text;
    const link = element.contains(document.activeElement) && document.activeElement.href;
    fill(element, draw(data));
    if (link) [...element.querySelectorAll("a")].find(({ href }) => href === link)?.focus();
  };
}

function build(element, classes, children) {
  const attributes = children[0]?.constructor === Object ? children.shift() : {};
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (value === true) element.setAttribute(name, "");
    else if (value !== false && value != null) element.setAttribute(name, value);
  }
  if (classes.length) element.classList.add(...classes);
  return fill(element, children);
}
