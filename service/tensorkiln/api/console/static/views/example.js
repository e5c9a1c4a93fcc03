// The request that the try-it panel starts with.

import { call, json, modelPath } from "../lib/api.js";

const BLANKS = { BOOL: true, BYTES: "1" };

/** Gives the request's text, and whether it is known to run. */
export async function exampleRequest(status, signal) {
  try {
    const { responseText } = await call(modelPath(status, "example"), { signal });
    return { text: responseText, proven: true };
  } catch (error) {
    // The API key may not read the example, and a model that took no generated input has none.
    if (error.status !== 403 && error.status !== 404) throw error;
    const { inputs } = await json(modelPath(status), { signal });
    const required = inputs.filter(({ parameters }) => !parameters?.optional);
    return { text: JSON.stringify({ inputs: required.map(ones) }), proven: false };
  }
}

function ones({ name, datatype, shape: declared }) {
  const shape = declared.map(Math.abs);
  const data = Array(shape.reduce((a, b) => a * b, 1)).fill(BLANKS[datatype] ?? 1);
  return { name, datatype, shape, data };
}
