// The pieces that every view is made of.

import { fill, h, svg } from "./dom.js";
import { sentence } from "./format.js";
import { icon } from "./icons.js";

export const card = (title, ...content) => h("section.card", h("h2", title), content);
export const note = (...content) => h("p.note", content);
export const code = (text) => h("code", text);
export const badge = (text, tone = text) => h("span.badge", { "data-tone": tone }, text);
export const empty = (title, ...content) => h(".empty", h("h2", title), note(content));
export const loading = () => h(".empty", { role: "status" }, h(".spinner"), note("Loading"));

export const field = (label, control, hint) =>
  h(".field", h("label", h("span", label), control), hint && h("small", hint));

export const figure = (label, value, ...more) =>
  h(".card.figure", { role: "group", "aria-label": label }, h("span", label), h("b", value), more);

export const button = (label, onclick, symbol) =>
  h("button", { type: "button", onclick }, symbol && icon(symbol), label);

export const iconButton = (label, onclick, symbol) =>
  h("button.quiet", { type: "button", onclick, title: label, "aria-label": label }, icon(symbol));

export const select = (choices, chosen, attributes = {}) =>
  h(
    "select",
    attributes,
    choices.map((choice) => h("option", { selected: choice === chosen }, String(choice))),
  );

export const filterBox = (label, oninput) =>
  h("input", { type: "search", placeholder: "Filter", "aria-label": `Filter ${label}`, oninput });

export function problem({ message, code: name }, ...more) {
  const text = h("div", h("p", sentence(message)), name && code(name), more);
  return h(".problem", { role: "alert" }, icon("alert"), text);
}

export const notice = (...content) =>
  h(".problem.mild", { role: "note" }, icon("alert"), h("div", content));

/** Pairs of a label and a value. Those with no value are left out. */
export function facts(pairs) {
  const known = pairs.filter(([, value]) => value || value === 0);
  return h(
    "dl.facts",
    known.map(([label, value]) => [h("dt", label), h("dd", value)]),
  );
}

/** `columns` maps each heading to a function of the row. A leading "#" marks numbers. */
export function table(columns, rows) {
  const entries = Object.entries(columns);
  const cell = (tag, heading, content) => h(heading[0] === "#" ? `${tag}.number` : tag, content);
  const head = h(
    "tr",
    entries.map(([heading]) => cell("th", heading, heading.replace("#", ""))),
  );
  const line = (row) =>
    h(
      "tr",
      entries.map(([heading, of]) => cell("td", heading, of(row))),
    );
  return h(".scroll", h("table", h("thead", head), h("tbody", rows.map(line))));
}

/** A bar that fills `share` of its track. */
export const bar = (share) =>
  svg("svg.bar", { "aria-hidden": "true" }, svg("rect", { width: `${100 * (share || 0)}%` }));

/** Buttons of which one is pressed. `choose` is called at once with `first`. */
export function segments(label, names, choose, first = names[0]) {
  const press = (chosen) => {
    buttons.forEach((each, index) => (each.ariaPressed = names[index] === chosen));
    choose(chosen);
  };
  const buttons = names.map((name) => button(name, () => press(name)));
  press(first);
  return h(".segments", { role: "group", "aria-label": label }, buttons);
}

/** A block of code with a button that copies it. */
export function snippet(text) {
  const block = h("pre", { tabindex: 0 }, text);
  const copy = iconButton("Copy", copyBlock, "copy");
  function copyBlock() {
    // `navigator.clipboard` is missing from pages that come over plain HTTP from another machine.
    getSelection().selectAllChildren(block);
    if (!document.execCommand("copy")) return;
    getSelection().removeAllRanges();
    fill(copy, icon("check"));
    setTimeout(() => fill(copy, icon("copy")), 1500);
  }
  return h(".snippet", block, copy);
}
