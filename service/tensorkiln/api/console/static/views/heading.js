// A version's name and state, and what can be done with it.

import { catalog, listed } from "../feeds.js";
import { call, modelPath } from "../lib/api.js";
import { ask } from "../lib/dialogs.js";
import { fill, h, redrawer } from "../lib/dom.js";
import { badge, button, note } from "../lib/widgets.js";
import { currentRoute, linkTo } from "../routes.js";
import { askForUpload } from "./upload.js";

export function heading({ name, version, state }, signal) {
  const picker = h("select", {
    "aria-label": "Version",
    onchange: () => (location.hash = linkTo({ ...currentRoute(), version: picker.value })),
  });
  const redraw = redrawer(picker, (choices) =>
    choices.map(([value, label]) => h("option", { value, selected: value === version }, label)),
  );
  const unloaded = h(".contents");
  const uploading = button("New version", () => askForUpload(name), "upload");
  catalog.watch(() => {
    const model = listed(name);
    fill(unloaded, model?.unloaded && badge("unloaded"));
    // Its versions come from the folder of `--models`.
    uploading.hidden = model?.source === "folder";
    const others = (model?.versions ?? []).filter((each) => each.version !== version);
    const choices = others.map((each) => [each.version, `Version ${each.version} (${each.state})`]);
    redraw([[version, `Version ${version}`], ...choices].sort(([a], [b]) => b - a));
  }, signal);

  const actions = h(
    ".row",
    picker,
    uploading,
    button("Delete", () => askToDelete(name, version), "trash"),
  );
  return h("header.title", h("h1", name), badge(state), unloaded, actions);
}

function askToDelete(name, version) {
  const all = h("input", { type: "checkbox" });
  ask({
    title: `Delete version ${version} of ${name}?`,
    content: [
      note("Requests in flight finish. This cannot be undone."),
      h("label.row", all, "Delete all its other versions too"),
    ],
    action: "Delete",
    danger: true,
    async submit() {
      await call(modelPath(all.checked ? { name } : { name, version }), { method: "DELETE" });
      await catalog.refresh();
      location.hash = linkTo(listed(name) ? { name } : {});
    },
  });
}
