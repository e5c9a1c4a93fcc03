// What a version takes and gives, what runs it, and where it came from.

import { json, modelPath } from "../lib/api.js";
import { awaited, downloadButton } from "../lib/dialogs.js";
import { h } from "../lib/dom.js";
import { bytes, engineName, moment, sentence, shape, text } from "../lib/format.js";
import { badge, card, code, facts, table } from "../lib/widgets.js";
import { aliasesCard } from "./aliases.js";
import { trafficFigures } from "./traffic.js";

export function overviewTab(status, signal) {
  const isOwn = ({ name, version }) => name === status.name && version === status.version;
  const ready = status.state === "ready";
  return h(
    ".stack",
    ready && trafficFigures(isOwn, signal),
    ready && awaited(json(modelPath(status), { signal }).then(signature)),
    h(".columns", status.engine && engineCard(status.engine), uploadCard(status)),
    ready && aliasesCard(status, signal),
    status.other_signatures.length > 0 &&
      card("Other signatures", table(SIGNATURE_COLUMNS, status.other_signatures)),
  );
}

const TENSOR_COLUMNS = {
  Name: ({ name, parameters }) => [code(name), parameters?.optional && [" ", badge("optional")]],
  Datatype: ({ datatype }) => datatype,
  Shape: (tensor) => code(shape(tensor.parameters?.any_rank ? null : tensor.shape)),
};

const signature = ({ inputs, outputs }) =>
  h(
    ".columns",
    card("Inputs", table(TENSOR_COLUMNS, inputs)),
    card("Outputs", table(TENSOR_COLUMNS, outputs)),
  );

const SIGNATURE_COLUMNS = {
  Name: ({ name }) => code(name),
  State: ({ state }) => badge(state),
  Engine: ({ engine, error }) => (error ? sentence(error.error) : engineName(engine)),
};

const engineCard = (engine) =>
  card(
    "Engine",
    facts([
      ["Runtime", `${engine.runtime}${engine.cached ? ", from the cache" : ""}`],
      ["Not compiled", engine.fallback_reason && sentence(engine.fallback_reason)],
      ["Runs in", engine.confined ? "A confined child" : "The API process"],
      ["Device", `${engine.device} (${engine.provider})`],
      ["CUDA graphs", engine.cuda_graphs && "On"],
      ["Precision", engine.precision],
      ["Optimization", engine.optimization],
      ["Batching", `${engine.batching ? "On" : "Off"}: ${engine.batching_reason}`],
    ]),
  );

function uploadCard(status) {
  const file = ({ role, filename, size }) => {
    // A client may have given the samples the same file name as the model.
    const part = role === "model" ? filename : role;
    const saving = downloadButton(filename, modelPath(status, "file", { part }));
    return [sentence(role), h(".file", code(filename), h("small", bytes(size)), saving)];
  };
  const options = Object.entries(status.options).map(([name, value]) =>
    h("div", code(`${name}=${text(value)}`)),
  );
  return card(
    "Upload",
    facts([
      ["Format", status.format],
      ["Uploaded", moment(status.created_at)],
      ["Options", options.length ? options : "The defaults"],
      ["SHA-256", code(status.sha256)],
      ...status.parts.map(file),
    ]),
  );
}
