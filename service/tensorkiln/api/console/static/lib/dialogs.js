// Modal dialogs, and the two that any view may need: the key and an error.

import { download, key } from "./api.js";
import { fill, h } from "./dom.js";
import { button, field, iconButton, loading, note, problem } from "./widgets.js";

/** Shows a form that closes once `submit` has succeeded, and otherwise says why it has not. */
export function ask({ title, content, action, danger = false, submit }) {
  const closing = new AbortController();
  const close = () => dialog.close();
  const fault = h("div");
  const confirm = h(danger ? "button.danger" : "button.primary", action);
  async function onsubmit(event) {
    event.preventDefault();
    confirm.disabled = true;
    fill(fault);
    try {
      await submit?.(closing.signal);
      close();
    } catch (error) {
      fill(fault, explain(error)).scrollIntoView({ block: "nearest" });
      confirm.disabled = false;
      confirm.focus();
    }
  }
  function onclose() {
    closing.abort();
    dialog.remove();
  }
  const form = h(
    "form",
    { onsubmit },
    h("header", h("h2", title), iconButton("Close", close, "close")),
    h(".stack", content, fault),
    h("footer", submit && button("Cancel", close), confirm),
  );
  const dialog = h("dialog", { "aria-label": title, onclose }, form);
  document.body.append(dialog);
  dialog.showModal();
  return dialog;
}

export function askForKey() {
  const input = h("input", {
    type: "password",
    autocomplete: "off",
    value: key.get(),
    pattern: " *[!-~]* *",
    autofocus: true,
  });
  ask({
    title: "Key",
    content: [
      field("API key or admin key", input, "Kept in this tab until you close it."),
      note("The API key shows models and runs them. The admin key allows everything."),
    ],
    action: "Use key",
    submit() {
      key.set(input.value.trim());
      dispatchEvent(new Event("keychange"));
    },
  });
}

const needsKey = (error) => error?.status === 401 || error?.status === 403;

/** An error, with the way out if that is a key. */
export const explain = (error) =>
  problem(error, needsKey(error) && button("Enter key", askForKey, "key"));

export function downloadButton(label, path, filename = label) {
  const report = (error) => ask({ title: "That failed", content: explain(error), action: "OK" });
  return iconButton(`Download ${label}`, () => download(path, filename).catch(report), "download");
}

/** An element that shows what `promise` gives, once it does, or else its error. */
export function awaited(promise) {
  const place = h(".contents", loading());
  promise.then(
    (content) => fill(place, content),
    (error) => fill(place, explain(error)),
  );
  return place;
}
