// The list of models.

import { catalog, newest } from "../feeds.js";
import { h, redrawer } from "../lib/dom.js";
import { icon } from "../lib/icons.js";
import { badge, filterBox, note } from "../lib/widgets.js";
import { currentRoute, linkTo } from "../routes.js";
import { askForUpload } from "./upload.js";

export function sidebar() {
  const filter = filterBox("models", update);
  const list = h("nav", { "aria-label": "Models" });
  const redraw = redrawer(list, (items) => items.map(item));
  const notice = note();

  function update() {
    const [wanted, open] = [filter.value.toLowerCase(), currentRoute().name];
    const models = (catalog.value ?? []).filter(({ name }) => name.toLowerCase().includes(wanted));
    redraw(
      models.map(newest).map(({ name, version, state, format }) => {
        return { name, version, state, format, current: name === open };
      }),
    );
    const offline = catalog.error?.status === 0 && "The server cannot be reached.";
    notice.textContent = offline || (wanted && !models.length ? "No model matches." : "");
  }

  catalog.watch(update);
  addEventListener("hashchange", update);
  const upload = h("button.primary", { onclick: () => askForUpload() }, icon("upload"), "Upload");
  return [upload, filter, notice, list];
}

const item = ({ name, version, state, format, current }) =>
  h(
    "a.model",
    { href: linkTo({ name, version }), "aria-current": current && "page", title: name },
    h("b", name),
    h("small", `v${version}`, format && ` · ${format}`),
    badge(state),
  );
