// One route: what it does, and a form that calls it.

import { h } from "../lib/dom.js";
import { icon } from "../lib/icons.js";
import { pretty } from "../lib/json.js";
import { parameterFields } from "../lib/parameters.js";
import { showReply } from "../lib/reply.js";
import { code, facts, field, note } from "../lib/widgets.js";
import { prose, typeName } from "./schema.js";

const PLACEHOLDER = /\{(\w+)\}/g;

export function operationView(operation) {
  const { method, path, summary, description } = operation;
  const line = h(
    "summary",
    h("b.method", { "data-method": method }, method),
    code(path),
    h("small", summary),
  );
  const body = h(
    ".stack",
    description && note(prose(description)),
    replies(operation),
    form(operation),
  );
  return h("details.entry", line, body);
}

function replies({ responses }) {
  // Every error has one form, which the top of the page gives.
  const successes = Object.entries(responses).filter(([status]) => status < 400);
  return facts(
    successes.map(([status, { content = {} }]) => [
      `Reply ${status}`,
      Object.entries(content).map(([type, { schema = {} }]) =>
        h("div", type, schema.$ref && [": ", code(typeName(schema))]),
      ),
    ]),
  );
}

function form({ method, path, parameters = [], requestBody }) {
  const fields = parameterFields(parameters);
  const body = requestBody && bodyControl(requestBody.content["application/json"]);
  const example = requestBody?.content["application/octet-stream"]?.example;
  const reply = h(".stack.reply");

  function onsubmit(event) {
    event.preventDefault();
    const filled = path.replace(PLACEHOLDER, (_, name) => encodeURIComponent(fields.path()[name]));
    const content = body?.files
      ? (body.files[0] ?? example)
      : body && new Blob([body.value], { type: "application/json" });
    showReply(reply, `.${filled}?${fields.query()}`, { method, body: content });
  }

  const sending = h(method === "DELETE" ? "button.danger" : "button.primary", icon("play"), "Send");
  return h(
    "form.stack",
    { onsubmit },
    fields.element,
    body && field("body", body, example && "With no file, an example is sent."),
    h(".row", sending),
    reply,
  );
}

function bodyControl(json) {
  if (!json) return h("input", { type: "file" });
  return h("textarea.editor", { spellcheck: "false" }, pretty(JSON.stringify(json.example ?? {})));
}
