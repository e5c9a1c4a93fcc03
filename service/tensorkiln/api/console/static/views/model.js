// The page of one version: its heading, its compile while that runs, and then its tabs.

import { catalog, isSettled, listed } from "../feeds.js";
import { graphTab } from "../graph/tab.js";
import { json, modelPath } from "../lib/api.js";
import { explain } from "../lib/dialogs.js";
import { fill, h, redrawer } from "../lib/dom.js";
import { Feed } from "../lib/feed.js";
import { loading, problem } from "../lib/widgets.js";
import { currentRoute, linkTo } from "../routes.js";
import { heading } from "./heading.js";
import { notices } from "./notices.js";
import { optimizerTab } from "./optimizer.js";
import { overviewTab } from "./overview.js";
import { compileProgress } from "./progress.js";
import { reportTab } from "./report.js";
import { tryTab } from "./try.js";

const TABS = {
  overview: { label: "Overview", draw: overviewTab },
  graph: { label: "Graph", draw: graphTab },
  report: { label: "Report", draw: reportTab },
  optimizer: { label: "Optimizer", draw: optimizerTab },
  try: { label: "Try it", draw: tryTab },
};

export function modelPage(route, signal) {
  const page = h(".page", loading());
  const feed = new Feed(
    () => json(modelPath(route, "status"), { signal }),
    (status) => (status && !isSettled(status) ? 250 : 5000),
  );
  const progress = h(".contents");
  const drawProgress = redrawer(progress, compileProgress());
  const redraw = redrawer(page, ({ refusal }) => {
    if (refusal) return explain(feed.error);
    const status = feed.value;
    return [heading(status, signal), isSettled(status) ? tabs(status, signal) : progress];
  });

  feed.watch(({ value, error }) => {
    // A moment without the server should not cost the request that someone is editing.
    if (error && value && (!error.status || error.status >= 500)) return;
    if (error) return redraw({ refusal: error.message });
    if (!route.version) return location.replace(linkTo(value));
    drawProgress({ state: value.state, stage: value.stage });
    const { state, engine, notes, other_signatures: others } = value;
    redraw({ state, engine, notes, others });
    const known = listed(value.name)?.versions;
    if (!known?.some((each) => each.version === value.version && each.state === state))
      catalog.refresh();
  }, signal);
  return page;
}

function tabs(status, signal) {
  const { name, version, error } = status;
  const offered = Object.keys(TABS).filter((tab) => !(error && tab === "try"));
  const links = offered.map((tab) =>
    h("a", { href: linkTo({ name, version, tab }) }, TABS[tab].label),
  );
  const panel = h(".panel");
  // Kept, so that a zoom or an edit is still there on coming back.
  const drawn = {};

  function show() {
    const asked = currentRoute().tab;
    const tab = offered.includes(asked) ? asked : error ? "graph" : "overview";
    links.forEach((link, index) => (link.ariaCurrent = offered[index] === tab ? "page" : null));
    fill(panel, (drawn[tab] ??= TABS[tab].draw(status, signal)));
  }

  addEventListener("hashchange", show, { signal });
  show();
  const failure = error && problem({ message: error.error, code: error.code });
  return [failure, notices(status), h("nav.tabs", { "aria-label": "Views" }, links), panel];
}
