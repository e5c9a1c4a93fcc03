// Edit a request, send it, and take it away as code.

import { modelPath, ROOT, save } from "../lib/api.js";
import { awaited } from "../lib/dialogs.js";
import { fill, h } from "../lib/dom.js";
import { bytes } from "../lib/format.js";
import { icon } from "../lib/icons.js";
import { pretty } from "../lib/json.js";
import { showReply } from "../lib/reply.js";
import { button, card, code, note, segments, snippet } from "../lib/widgets.js";
import { exampleRequest } from "./example.js";
import { curl, python, REQUEST_FILE } from "./snippets.js";

const LANGUAGES = { curl, Python: python };
// In characters: past these a command line is unreadable, and a text area is slow.
const LONGEST_INLINE = 4000;
const LONGEST_EDITED = 100_000;

export const tryTab = (status, signal) =>
  awaited(exampleRequest(status, signal).then((example) => panel(status, example, signal)));

function panel(status, { text, proven }, signal) {
  const path = modelPath(status, "infer");
  const reply = h(".stack.reply", note("Send the request to see the reply."));
  const sample = h(".stack");
  let body, language;

  function drawSample() {
    const long = body.length > LONGEST_INLINE;
    const saving = button(REQUEST_FILE, () => save(new Blob([body]), REQUEST_FILE), "download");
    const source = LANGUAGES[language](new URL(path, ROOT), long ? undefined : body);
    fill(
      sample,
      snippet(source),
      long && h(".row", saving, note("The request is long, so the code reads it from this file.")),
    );
  }

  const editor = h("textarea.editor", {
    "aria-label": "Request",
    spellcheck: "false",
    oninput() {
      body = editor.value;
      drawSample();
    },
    onkeydown: (event) => event.key === "Enter" && (event.ctrlKey || event.metaKey) && run(),
  });

  function load(request) {
    body = request;
    editor.readOnly = body.length > LONGEST_EDITED;
    editor.value = editor.readOnly ? pretty(body, 20) : body;
    hint.textContent = editor.readOnly
      ? `${bytes(body.length)} is too long to edit here, but is sent whole.`
      : "Ctrl+Enter sends.";
    if (language) drawSample();
  }

  const run = () => showReply(reply, path, { method: "POST", body, signal });
  const hint = h("small.grow");
  const picker = h("input", {
    type: "file",
    hidden: true,
    async onchange() {
      load(await picker.files[0].text());
      picker.value = "";
    },
  });
  load(pretty(text));
  const languages = segments("Language", Object.keys(LANGUAGES), (chosen) => {
    language = chosen;
    drawSample();
  });

  const origin = proven
    ? "These inputs ran when the model was compiled."
    : "These inputs are made from the shapes alone, so the model may reject them.";
  const actions = h(
    ".row",
    h("button.primary", { onclick: run }, icon("play"), "Send"),
    button("Open a file", () => picker.click()),
    picker,
    hint,
  );
  return h(
    ".stack",
    h(
      ".columns",
      card("Request", h("div", code(`POST /${path}`), h("small.line", origin)), editor, actions),
      card("Reply", reply),
    ),
    card("From your own code", languages, sample),
  );
}
