// The options of an upload. They are read from the server's own schema, so none is ever missing.

import { json } from "../lib/api.js";
import { awaited } from "../lib/dialogs.js";
import { h } from "../lib/dom.js";
import { parameterFields } from "../lib/parameters.js";

export function optionFields() {
  let fields;
  async function load() {
    const { paths } = await json("openapi.json");
    const { parameters } = paths["/v2/models/{name}"].post;
    // The console follows the compile itself.
    fields = parameterFields(
      parameters.filter((each) => each.in === "query" && each.name !== "wait"),
    );
    return fields.element;
  }
  return {
    element: h("details", h("summary", "Options"), awaited(load())),
    query: () => fields?.query() ?? "",
  };
}
