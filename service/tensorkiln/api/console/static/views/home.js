// The first page: all traffic, and every model at a glance.

import { catalog, newest } from "../feeds.js";
import { ROOT } from "../lib/api.js";
import { askForKey, explain } from "../lib/dialogs.js";
import { h, redrawer } from "../lib/dom.js";
import { bytes, engineName, moment, NOTHING } from "../lib/format.js";
import { icon } from "../lib/icons.js";
import { badge, button, card, empty, loading, note, snippet, table } from "../lib/widgets.js";
import { linkTo } from "../routes.js";
import { curlCommand } from "./snippets.js";
import { trafficFigures } from "./traffic.js";
import { askForUpload, FORMATS } from "./upload.js";

export function home(signal) {
  const page = h(".page", loading());
  const figures = trafficFigures(() => true, signal);
  const redraw = redrawer(page, ({ models, refused }) => {
    if (refused === 401) return locked();
    if (refused !== undefined) return explain(catalog.error);
    const heading = h("header.title", h("h1", models.length ? "Models" : "Serve your first model"));
    return [
      heading,
      models.length > 0 && [
        figures,
        card("Newest versions", h(".inventory", table(COLUMNS, models))),
      ],
      invitation(),
    ];
  });
  catalog.watch(
    ({ value, error }) => redraw({ models: value, refused: error && (error.status ?? 0) }),
    signal,
  );
  return page;
}

const COLUMNS = {
  Model: (model) => h("a", { href: linkTo(newest(model)) }, model.name),
  Version: (model) => newest(model).version,
  State: (model) => badge(newest(model).state),
  Format: (model) => newest(model).format ?? NOTHING,
  Engine: (model) => engineName(newest(model).engine),
  Aliases: ({ aliases }) => Object.keys(aliases).join(", ") || NOTHING,
  Size: (model) => bytes(newest(model).size),
  Uploaded: (model) => moment(newest(model).created_at),
};

function invitation() {
  const url = new URL("v2/models/my-model?wait=true", ROOT);
  return h(
    ".columns",
    h(
      "button.dropzone",
      { onclick: () => askForUpload() },
      icon("upload"),
      h("b", "Drop a model anywhere on this page"),
      h("small", FORMATS),
    ),
    card(
      "Or from a terminal",
      snippet(curlCommand(url, "-X POST -T model.onnx", "ADMIN")),
      note(
        "It is compiled, checked against the original and served. There is nothing to configure.",
      ),
    ),
  );
}

function locked() {
  const view = empty("This server needs a key", "Enter its API key or its admin key.");
  view.append(button("Enter key", askForKey, "key"));
  return view;
}
