// What training left in the upload: hyperparameters, and state tensors with their histograms.

import { json, modelPath } from "../lib/api.js";
import { awaited, downloadButton } from "../lib/dialogs.js";
import { fill, h, svg } from "../lib/dom.js";
import { bytes, count, NOTHING, number, sentence, shape, words } from "../lib/format.js";
import {
  badge,
  button,
  card,
  code,
  empty,
  figure,
  filterBox,
  note,
  table,
} from "../lib/widgets.js";

const ROWS_AT_A_TIME = 100;

export const optimizerTab = (status, signal) =>
  awaited(json(modelPath(status, "optimizer"), { signal }).then((found) => view(status, found)));

function view(
  status,
  { optimizer, step, state_bytes, hyperparameters, state, accumulators, notes },
) {
  const remarks = notes.map((text) => note(sentence(text)));
  if (!optimizer && !hyperparameters.length && !state.length && !accumulators.length) {
    const advice = "For a PyTorch model, upload its checkpoint together with it.";
    return h(".card", empty("This upload holds no optimizer state", advice), remarks);
  }
  const columns = tensorColumns(status);
  return h(
    ".stack",
    h(
      ".figures",
      figure("Optimizer", optimizer ?? NOTHING),
      figure("Step", number(step)),
      figure("State", bytes(state_bytes), h("small", count(state.length, "tensor"))),
      figure(
        "Left out of the engine",
        status.engine ? bytes(status.report?.training_bytes_dropped ?? 0) : NOTHING,
      ),
    ),
    remarks,
    listing("Hyperparameters", HYPERPARAMETER_COLUMNS, hyperparameters),
    listing("State", columns, state),
    listing("Accumulators", columns, accumulators),
  );
}

const HYPERPARAMETER_COLUMNS = {
  Kind: ({ kind }) => words(kind),
  Name: ({ name }) => code(name),
  Weight: ({ parameter }) => (parameter ? code(parameter) : NOTHING),
  "#Value": ({ value }) => (value === null ? h("small", "not stored") : String(value)),
};

function tensorColumns(status) {
  const pathOf = (name) => modelPath(status, `optimizer/tensors/${encodeURIComponent(name)}`);
  return {
    Tensor: ({ name, parameter }) => [code(parameter ?? name), parameter && h("small.line", name)],
    Kind: ({ kind }) => words(kind),
    Shape: (tensor) =>
      tensor.shape && [code(shape(tensor.shape)), h("small.line", tensor.datatype)],
    Values: (tensor) => (tensor.stored ? histogram(tensor.histogram) : h("small", "not stored")),
    "#Min": ({ min }) => number(min),
    "#Mean": ({ mean }) => number(mean),
    "#Max": ({ max }) => number(max),
    "#L2 norm": ({ norm }) => number(norm),
    "#Non-finite": ({ non_finite: n }) => (n ? badge(number(n), "failed") : number(n)),
    "#File": ({ name, stored }) => stored && downloadButton(name, pathOf(name), `${name}.npy`),
  };
}

function histogram(bins) {
  if (!bins) return NOTHING;
  const { edges, counts } = bins;
  if (counts.length === 1) return h("small", `all ${number(edges[0])}`);
  const top = Math.max(...counts);
  const column = (n, index) => {
    // A few outliers are what one looks for, so no bin that holds any is too low to see.
    const height = n && Math.max(n / top, 0.06);
    const title = svg(
      "title",
      `${number(edges[index])} to ${number(edges[index + 1])}: ${count(n, "value")}`,
    );
    return svg("rect", { x: index, y: 1 - height, width: 0.8, height }, title);
  };
  const label = `Histogram from ${number(edges[0])} to ${number(edges.at(-1))}`;
  const box = { viewBox: `0 0 ${counts.length} 1`, preserveAspectRatio: "none" };
  return svg("svg.histogram", { ...box, role: "img", "aria-label": label }, counts.map(column));
}

/** A large model has thousands of tensors, so the table is filtered and grows on demand. */
function listing(title, columns, rows) {
  if (!rows.length) return null;
  const place = h(".stack");
  const filter = filterBox(title, () => draw());
  function draw(most = ROWS_AT_A_TIME) {
    const wanted = filter.value.toLowerCase();
    const found = rows.filter(({ name, parameter, kind }) =>
      [name, parameter, words(kind)].some((text) => text?.toLowerCase().includes(wanted)),
    );
    const more = button(`Show more (${number(found.length - most)} left)`, () =>
      draw(most + ROWS_AT_A_TIME),
    );
    fill(place, table(columns, found.slice(0, most)), found.length > most && h(".row", more));
  }
  draw();
  return card(title, rows.length > 10 && h(".row", filter), place);
}
