// The API reference, drawn from the server's OpenAPI document.

import { json } from "../lib/api.js";
import { awaited } from "../lib/dialogs.js";
import { fill, h } from "../lib/dom.js";
import { sentence } from "../lib/format.js";
import { frame } from "../lib/frame.js";
import { badge, note } from "../lib/widgets.js";
import { operationView } from "./operation.js";
import { prose, schemaView } from "./schema.js";

const contents = h("nav", { "aria-label": "Contents" });

function reference({ info, paths, components }) {
  const operations = Object.entries(paths).flatMap(([path, methods]) =>
    Object.entries(methods).map(([method, rest]) => ({
      ...rest,
      path,
      method: method.toUpperCase(),
    })),
  );
  const groups = Map.groupBy(operations, ({ tags }) => tags?.[0] ?? "other");
  const sections = [...groups].map(([tag, members]) => [tag, members.map(operationView)]);
  sections.push(["schemas", Object.entries(components.schemas).map(schemaView)]);
  fill(
    contents,
    sections.map(([tag]) => h("a", { href: `#${tag}` }, sentence(tag))),
  );
  return [
    h(
      "header.title",
      h("h1", "API reference"),
      badge(info.version),
      h(".row", h("a", { href: "openapi.json" }, "openapi.json")),
    ),
    note(
      prose(
        'Keys travel as `Authorization: Bearer KEY`. Every error is `{"error": "…", "code": "…"}`.',
      ),
    ),
    note(prose(info.description)),
    sections.map(([tag, views]) => h("section.group", { id: tag }, h("h2", sentence(tag)), views)),
  ];
}

fill(frame("API", contents), h(".page", awaited(json("openapi.json").then(reference))));
