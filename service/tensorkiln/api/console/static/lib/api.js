// Talks to the server that served this page.

/** Found from this file's own address, so that any path prefix works. */
export const ROOT = new URL("../../", import.meta.url);

const KEY_ITEM = `tensorkiln key ${ROOT.pathname}`;

export const key = {
  get: () => sessionStorage.getItem(KEY_ITEM) ?? "",
  set: (value) => sessionStorage.setItem(KEY_ITEM, value),
};

class Refusal extends Error {
  constructor(status, { error, code }) {
    super(error);
    Object.assign(this, { status, code });
  }
}

/** The path of a model or version, or of its `route`. Undefined parameters are left out. */
export function modelPath({ name, version }, route, query = {}) {
  const steps = (version ? [name, "versions", version] : [name]).map(encodeURIComponent);
  const path = ["v2/models", ...steps, route].filter(Boolean).join("/");
  const given = Object.entries(query).filter(([, value]) => value !== undefined);
  return given.length ? `${path}?${new URLSearchParams(given)}` : path;
}

/** Resolves with the finished XMLHttpRequest, which unlike `fetch` reports an upload's progress. */
export function send(path, { method = "GET", body, type = "", signal, onProgress } = {}) {
  return new Promise((resolve, reject) => {
    signal?.throwIfAborted();
    const request = new XMLHttpRequest();
    const abort = () => request.abort();
    request.open(method, new URL(path, ROOT));
    request.responseType = type;
    if (key.get()) request.setRequestHeader("Authorization", `Bearer ${key.get()}`);
    if (onProgress) request.upload.onprogress = ({ loaded, total }) => onProgress(loaded, total);
    request.onload = () => resolve(request);
    request.onabort = () => reject(signal?.reason);
    request.onerror = () => reject(new Refusal(0, { error: "the server cannot be reached" }));
    request.onloadend = () => signal?.removeEventListener("abort", abort);
    signal?.addEventListener("abort", abort);
    request.send(body);
  });
}

/** As `send`, but an error status is thrown as a `Refusal`. */
export async function call(path, options) {
  const reply = await send(path, options);
  if (reply.status < 400) return reply;
  // A proxy's error page is not JSON.
  const otherwise = { error: `the server answered ${reply.status} ${reply.statusText}` };
  const problem = await new Response(reply.response).json().catch(() => otherwise);
  throw new Refusal(reply.status, problem);
}

export const json = async (path, options) => JSON.parse((await call(path, options)).responseText);

/** A plain link could not carry the key. */
export async function download(path, filename) {
  save((await call(path, { type: "blob" })).response, filename);
}

export function save(blob, filename) {
  const href = URL.createObjectURL(blob);
  Object.assign(document.createElement("a"), { href, download: filename }).click();
  URL.revokeObjectURL(href);
}
