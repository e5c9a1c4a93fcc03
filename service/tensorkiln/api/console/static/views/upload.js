// The upload form, and files that are dropped on the page.

import { catalog } from "../feeds.js";
import { json, modelPath } from "../lib/api.js";
import { ask } from "../lib/dialogs.js";
import { fill, h } from "../lib/dom.js";
import { bytes } from "../lib/format.js";
import { icon } from "../lib/icons.js";
import { field, iconButton, note, select } from "../lib/widgets.js";
import { linkTo } from "../routes.js";
import { optionFields } from "./options.js";

export const FORMATS = "ONNX, TensorFlow, Keras, TFLite or PyTorch. Zip a folder first.";
const ROLES = ["model", "samples", "checkpoint"];
const TOLERANCE_HINT =
  "The error that you accept in exchange for speed, such as 0.03. It is measured on your samples: " +
  "add an .npz of real inputs above.";

/** Adds files to the form, while one is open. */
let addToForm;

export function acceptDrops() {
  const carriesFiles = (event) => event.dataTransfer.types.includes("Files");
  const highlight = (on) => document.body.classList.toggle("dropping", on);
  addEventListener("dragover", (event) => {
    if (!carriesFiles(event)) return;
    event.preventDefault();
    highlight(true);
  });
  addEventListener("dragleave", (event) => event.relatedTarget || highlight(false));
  addEventListener("drop", (event) => {
    if (!carriesFiles(event)) return;
    event.preventDefault();
    highlight(false);
    if ([...event.dataTransfer.items].some((item) => item.webkitGetAsEntry()?.isDirectory)) {
      const content = note("Pack it as a zip, tar or tar.gz file, and drop that.");
      return ask({ title: "A folder cannot be uploaded", content, action: "OK" });
    }
    if (!addToForm) askForUpload();
    addToForm([...event.dataTransfer.files]);
  });
}

export function askForUpload(givenName = "") {
  let parts = [];
  const name = h("input", {
    value: givenName,
    required: true,
    pattern: "[A-Za-z0-9][A-Za-z0-9._\\-]{0,127}",
    title: "Letters, digits, '.', '_' and '-', starting with a letter or digit",
    spellcheck: "false",
  });
  const picker = h("input.unseen", {
    type: "file",
    multiple: true,
    autofocus: true,
    onchange() {
      addToForm([...picker.files]);
      picker.value = "";
    },
  });
  const list = h("ul.parts");
  const tolerance = h("input", { type: "number", step: "any", placeholder: "None: full precision" });
  const options = optionFields();
  const progress = h("progress", { hidden: true, "aria-label": "Upload" });

  function keep(kept) {
    parts = kept;
    const remove = (part) => keep(parts.filter((other) => other !== part));
    fill(
      list,
      parts.map((part) => partRow(part, remove)),
    );
  }

  addToForm = (files) => {
    const added = files.map((file) => ({
      file,
      role: file.name.endsWith(".npz") ? "samples" : "model",
    }));
    keep([
      ...parts.filter((part) => !files.some((file) => file.name === part.file.name)),
      ...added,
    ]);
    name.value ||= nameFor(parts.find(({ role }) => role === "model")?.file.name ?? "");
  };

  async function submit(signal) {
    if (!parts.some(({ role }) => role === "model")) throw new Error("choose a model file first");
    const body = new FormData();
    for (const { role, file } of parts) body.append(role, file);
    const onProgress = (value, max) => Object.assign(progress, { max, value });
    const query = options.query();
    if (tolerance.value) query.set("tolerance", tolerance.value);
    const path = `${modelPath({ name: name.value })}?${query}`;
    progress.hidden = false;
    progress.scrollIntoView({ block: "nearest" });
    const sending = json(path, { method: "POST", body, signal, onProgress });
    location.hash = linkTo(await sending.finally(() => (progress.hidden = true)));
    catalog.refresh();
  }

  const content = [
    h(
      "label.dropzone",
      picker,
      icon("upload"),
      h("b", "Drop files here, or choose them"),
      h("small", FORMATS),
    ),
    list,
    field("Name", name, "A name that exists gets a new version."),
    field("Tolerance", tolerance, TOLERANCE_HINT),
    options.element,
    progress,
  ];
  const dialog = ask({ title: "Upload a model", content, action: "Upload", submit });
  dialog.addEventListener("close", () => (addToForm = undefined));
}

function partRow(part, remove) {
  const { name, size } = part.file;
  const role = select(ROLES, part.role, {
    "aria-label": `Role of ${name}`,
    onchange: () => (part.role = role.value),
  });
  const removal = iconButton(`Remove ${name}`, () => remove(part), "close");
  return h("li", h("span", name), h("small", bytes(size)), role, removal);
}

const nameFor = (filename) =>
  filename
    .split(".")[0]
    .replace(/[^\w-]+/g, "-")
    .replace(/^[_-]+|-+$/g, "")
    .slice(0, 128);
