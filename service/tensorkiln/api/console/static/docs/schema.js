// JSON schemas, as tables and as type names.

import { h } from "../lib/dom.js";
import { badge, code, note, table } from "../lib/widgets.js";

/** Text in which backticks mark code. */
export const prose = (text = "") =>
  text.split("`").map((piece, index) => (index % 2 ? code(piece) : piece));

export function typeName(schema) {
  const choices = schema.anyOf ?? schema.oneOf;
  if (schema.$ref) {
    const name = schema.$ref.split("/").at(-1);
    return h("a", { href: `#schema-${name}` }, name);
  }
  if (choices) return choices.map((choice, index) => [index > 0 && " | ", typeName(choice)]);
  if (schema.enum) return schema.enum.map((value) => JSON.stringify(value)).join(" | ");
  if (schema.type === "array") return ["[", typeName(schema.items ?? {}), "]"];
  return schema.type ?? "any";
}

export function schemaView([name, { description, properties = {}, required = [] }]) {
  const columns = {
    Field: ([field]) => [code(field), !required.includes(field) && [" ", badge("optional")]],
    Type: ([, schema]) => code(typeName(schema)),
    Meaning: ([, schema]) => prose(schema.description),
  };
  // With the id inside, a link to it also opens the details.
  const body = h(
    ".stack",
    { id: `schema-${name}` },
    description && note(prose(description)),
    table(columns, Object.entries(properties)),
  );
  return h("details.entry", h("summary", code(name)), body);
}
