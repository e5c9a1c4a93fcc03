// Sends a request that a person wrote, and shows whatever comes back.

import { save, send } from "./api.js";
import { explain } from "./dialogs.js";
import { fill, h } from "./dom.js";
import { bytes, duration } from "./format.js";
import { pretty } from "./json.js";
import { badge, iconButton, loading } from "./widgets.js";

const MOST_VALUES = 100;
const MOST_CHARACTERS = 200_000;

export async function showReply(place, path, options) {
  fill(place, loading());
  const start = performance.now();
  try {
    const { status, statusText, response } = await send(path, { ...options, type: "blob" });
    const summary = h(
      ".row",
      { role: "status" },
      badge(`${status} ${statusText}`, status < 400 ? "ready" : "failed"),
      h(
        "small.grow",
        `${duration((performance.now() - start) / 1000)} round trip · ${bytes(response.size)}`,
      ),
      iconButton("Download the reply", () => save(response, "reply"), "download"),
    );
    const text = await readable(response);
    fill(place, summary, text && h("pre", { tabindex: 0 }, text.slice(0, MOST_CHARACTERS)));
  } catch (error) {
    fill(place, explain(error));
  }
}

async function readable(blob) {
  if (blob.type === "application/json") return pretty(await blob.text(), MOST_VALUES);
  return /^text|xml/.test(blob.type) && blob.text();
}
