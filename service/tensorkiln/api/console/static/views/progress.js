// A compile as it goes through its stages.

import { h } from "../lib/dom.js";
import { icon } from "../lib/icons.js";
import { card } from "../lib/widgets.js";

export const STAGES = {
  queued: "Wait for a worker",
  import: "Unpack the upload and tell its format",
  inspect: "Read the graph and the optimizer state",
  validate: "Check the graph and load it",
  trial: "Record the original's answers",
  convert: "Convert to ONNX, if it is not",
  optimize: "Fold constants and fuse ops",
  verify: "Compare the engine with the original",
  batching: "Find out if requests can be merged",
  profile: "Time each op",
  tune: "Time other engines, and keep the fastest that is right",
  publish: "Store the engine",
};

/** Returns a function that draws the list for a status. */
export function compileProgress() {
  const names = Object.keys(STAGES);
  let reached = 0;
  return ({ state, stage }) => {
    // A compile goes back to earlier stages, as when it tries a milder optimization.
    reached = state === "queued" ? 0 : Math.max(reached, 1, names.indexOf(stage));
    const step = (name, index) =>
      h(
        index < reached ? "li.done" : "li",
        { "aria-current": index === reached && "step" },
        h(".mark", index < reached ? icon("check") : index === reached && h(".spinner")),
        h("b", name),
        h("span", STAGES[name]),
      );
    const now = h(
      "span",
      { role: "status" },
      stage ? `Compiling: ${stage}` : state === "queued" ? "Queued" : "Compiling",
    );
    return card(now, h("ol.steps", names.map(step)));
  };
}
