// The options of an upload. They are read from the server's own schema, so none is ever missing.

import { json } from "../lib/api.js";
import { awaited } from "../lib/dialogs.js";
import { h } from "../lib/dom.js";
import { parameterFields } from "../lib/parameters.js";

// The console follows a compile itself, and the form has a field of its own for the other.
const LEFT_OUT = ["wait", "tolerance"];

export function optionFields() {
  let fields;
  async function load() {
    const { paths } = await json("openapi.json");
    const { parameters } = paths["/v2/models/{name}"].post;
    fields = parameterFields(
      parameters.filter((each) => each.in === "query" && !LEFT_OUT.includes(each.name)),
    );
    return fields.element;
  }
  return {
    element: h("details", h("summary", "Options"), awaited(load())),
    query: () => fields?.query() ?? new URLSearchParams(),
  };
}
