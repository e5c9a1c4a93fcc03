// Starts the console, and shows the view that the address names.

import { catalog, traffic } from "./feeds.js";
import { fill } from "./lib/dom.js";
import { frame } from "./lib/frame.js";
import { currentRoute } from "./routes.js";
import { home } from "./views/home.js";
import { modelPage } from "./views/model.js";
import { sidebar } from "./views/sidebar.js";
import { acceptDrops } from "./views/upload.js";

const main = frame("Models", sidebar());
let shown;

function show() {
  shown?.life.abort();
  const [route, life] = [currentRoute(), new AbortController()];
  shown = { route, life };
  document.title = route.name ? `${route.name} · tensorkiln` : "tensorkiln";
  fill(main, route.name ? modelPage(route, life.signal) : home(life.signal)).scrollTo(0, 0);
}

addEventListener("hashchange", () => {
  const { name, version } = currentRoute();
  // A model's page changes its own tabs.
  if (name === shown.route.name && version === shown.route.version) return;
  show();
  main.focus();
});

addEventListener("keychange", async () => {
  await catalog.refresh();
  show();
});

// Watched from the start, so that every view opens with the last minute already drawn.
traffic.watch(() => {});
acceptDrops();
show();
