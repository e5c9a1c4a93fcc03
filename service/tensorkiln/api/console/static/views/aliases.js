// A model's aliases: which versions share the requests of each, and a form that changes that.

import { catalog, listed } from "../feeds.js";
import { call, modelPath } from "../lib/api.js";
import { ask } from "../lib/dialogs.js";
import { h, redrawer } from "../lib/dom.js";
import { percent } from "../lib/format.js";
import { bar, button, card, code, field, iconButton, note, table } from "../lib/widgets.js";
import { linkTo } from "../routes.js";

const DEFAULT_NOTE = "The alias named default answers the requests that name no version.";

export function aliasesCard({ name, version }, signal) {
  const list = h(".contents");
  const columns = {
    Alias: ([alias]) => code(alias),
    "Share of its requests": ([, { weights }]) => shares(name, weights),
    "#": ([alias, { weights }]) => [
      iconButton(`Change ${alias}`, () => askForWeights(name, alias, weights), "edit"),
      iconButton(`Remove ${alias}`, () => askToRemove(name, alias), "trash"),
    ],
  };
  const redraw = redrawer(list, (aliases) =>
    aliases.length
      ? table(columns, aliases)
      : note("None. An alias names a version, or splits requests between several for a canary."),
  );
  const adding = button("New alias", () => askForWeights(name, "", { [version]: 100 }), "plus");
  // The form offers the versions that the catalog lists, and a long catalog arrives late.
  adding.disabled = true;
  catalog.watch(() => {
    adding.disabled = !listed(name);
    redraw(Object.entries(listed(name)?.aliases ?? {}));
  }, signal);
  return card("Aliases", list, h(".row", adding));
}

function shares(name, weights) {
  const sum = Object.values(weights).reduce((a, b) => a + b);
  return h(
    ".shares",
    Object.entries(weights).map(([version, weight]) => [
      h("a", { href: linkTo({ name, version }) }, `Version ${version}`),
      bar(weight / sum),
      h("span.number", percent(weight / sum)),
    ]),
  );
}

function askForWeights(name, alias, weights) {
  const naming = h("input", {
    value: alias,
    readonly: Boolean(alias),
    autofocus: !alias,
    required: true,
    spellcheck: "false",
  });
  const inputs = (listed(name)?.versions ?? [])
    .filter(({ state }) => state === "ready")
    .map(({ version }) => [
      version,
      h("input", { type: "number", min: 0, step: "any", value: weights[version] }),
    ]);
  ask({
    title: alias ? `Change ${alias}` : `New alias of ${name}`,
    content: [
      field("Alias", naming, DEFAULT_NOTE),
      h(
        ".fields",
        inputs.map(([version, input]) => field(`Weight of version ${version}`, input)),
      ),
      note("Each version gets its weight's share of the sum. Leave a weight empty for none."),
    ],
    action: "Save",
    submit() {
      const given = inputs.filter(([, input]) => input.value);
      const chosen = given.map(([version, input]) => [version, input.valueAsNumber]);
      const body = JSON.stringify({ weights: Object.fromEntries(chosen) });
      return change(name, naming.value.trim(), { method: "PUT", body });
    },
  });
}

function askToRemove(name, alias) {
  const outcome =
    alias === "default"
      ? "The newest promoted version will answer the requests that name none."
      : "Requests that name it will be refused.";
  ask({
    title: `Remove the alias ${alias}?`,
    content: note(outcome),
    action: "Remove",
    danger: true,
    submit: () => change(name, alias, { method: "DELETE" }),
  });
}

async function change(name, alias, request) {
  await call(modelPath({ name }, `aliases/${encodeURIComponent(alias)}`), request);
  await catalog.refresh();
}
