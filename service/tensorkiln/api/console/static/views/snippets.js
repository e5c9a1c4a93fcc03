// Code to copy. It names the key's variable and never holds the key.

import { key } from "../lib/api.js";

export const REQUEST_FILE = "request.json";

const shellWord = (text) => `'${String(text).replaceAll("'", "'\\''")}'`;

export function curlCommand(url, rest, role = "API") {
  const authorization = key.get() && `-H "Authorization: Bearer $TENSORKILN_${role}_KEY"`;
  return [`curl ${shellWord(url)}`, authorization, rest].filter(Boolean).join(" \\\n  ");
}

/** With no `body`, these two read it from the file. */
export const curl = (url, body) =>
  curlCommand(
    url,
    body === undefined ? `--data-binary @${REQUEST_FILE}` : `--data-raw ${shellWord(body)}`,
  );

export function python(url, body) {
  const keyed = Boolean(key.get());
  const literal = `"""${body?.replaceAll("\\", "\\\\").replace(/"(?=""|"?$)/g, '\\"')}"""`;
  const standard = [keyed && "import os", body === undefined && "from pathlib import Path"].filter(
    Boolean,
  );
  return [
    standard.length > 0 && `${standard.join("\n")}\n`,
    "import httpx\n",
    `request = ${body === undefined ? `Path("${REQUEST_FILE}").read_bytes()` : literal}`,
    "reply = httpx.post(",
    `    ${JSON.stringify(url)},`,
    "    content=request,",
    keyed && `    headers={"Authorization": f"Bearer {os.environ['TENSORKILN_API_KEY']}"},`,
    ")",
    'for output in reply.raise_for_status().json()["outputs"]:',
    '    print(output["name"], output["shape"], output["data"][:10])',
  ]
    .filter(Boolean)
    .join("\n");
}
