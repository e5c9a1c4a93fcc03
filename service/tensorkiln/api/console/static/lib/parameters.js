// Form fields for the parameters of an OpenAPI operation.

import { h } from "./dom.js";
import { field, select } from "./widgets.js";

export function parameterFields(parameters) {
  const controls = new Map(parameters.map((parameter) => [parameter, controlFor(parameter)]));
  const given = (place) =>
    [...controls]
      .filter(([parameter]) => parameter.in === place)
      .flatMap(([{ name, schema }, control]) =>
        control.value
          .split("\n")
          .map((line) => line.trim())
          .filter((line) => line && line !== String(schema.default))
          .map((line) => [name, line]),
      );
  return {
    element: h(
      ".fields",
      [...controls].map(([each, control]) => field(each.name, control, each.description)),
    ),
    query: () => new URLSearchParams(given("query")),
    path: () => Object.fromEntries(given("path")),
  };
}

function controlFor({ schema, required }) {
  const choices = schema.type === "boolean" ? [true, false] : schema.enum;
  if (choices) return select(choices, schema.default);
  if (schema.type === "array")
    return h("textarea", { rows: 2, placeholder: "one a line", spellcheck: "false" });
  const value = required && schema.examples?.[0];
  return h("input", { required, value, placeholder: schema.default, spellcheck: "false" });
}
