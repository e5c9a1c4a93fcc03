// The graph view: one or two stages, a search over both, and the node that is selected.

import { fill, h } from "../lib/dom.js";
import { sentence } from "../lib/format.js";
import { nodeDetails, nodeList } from "./inspector.js";
import { Pane } from "./pane.js";

export function graphTab(status) {
  const events = { onChange: update, onSelect: select };
  const panes = [new Pane(status, status.state === "failed" ? "source" : "optimized", events)];
  const drawings = h(".panes", panes[0].element);
  const inspector = h(".inspector", { role: "region", "aria-label": "Nodes", tabindex: -1 });
  let selected;

  const search = h("input.grow", {
    type: "search",
    placeholder: "Op, name or tensor",
    "aria-label": "Search the graph",
    oninput: () => select(),
    onkeydown: ({ key, shiftKey }) => key === "Enter" && selectNext(shiftKey ? -1 : 1),
  });
  const compare = h(
    "button",
    { "aria-pressed": "false", onclick: toggleSecondPane },
    "Side by side",
  );

  function toggleSecondPane() {
    if (panes.length === 2) {
      panes.shift().element.remove();
    } else {
      const stage = panes[0].stage === "source" && !status.error ? "optimized" : "source";
      panes.unshift(new Pane(status, stage, events));
      drawings.prepend(panes[0].element);
    }
    compare.ariaPressed = panes.length === 2;
    update();
  }

  function select(pane, node) {
    selected = node && { pane, node };
    update();
    inspector.scrollTo(0, 0);
  }

  function goTo(pane, node) {
    select(pane, node);
    if (node) pane.reveal(node);
  }

  function selectNext(direction) {
    const found = panes.flatMap((pane) =>
      matches(pane.graph, search.value).map((node) => [pane, node]),
    );
    const at = found.findIndex(([, node]) => node === selected?.node);
    if (found.length) goTo(...found.at(at < 0 ? 0 : (at + direction) % found.length));
  }

  function update() {
    if (!panes.some(({ graph }) => graph.nodes.includes(selected?.node))) selected = undefined;
    const lists = [];
    for (const pane of panes) {
      const found = matches(pane.graph, search.value);
      pane.mark("match", search.value.trim() ? found : []);
      pane.mark("selected", selected?.pane === pane ? [selected.node] : []);
      if (!selected && pane.graph.nodes.length)
        lists.push(nodeList(sentence(pane.stage), found, (node) => goTo(pane, node)));
    }
    const { pane, node } = selected ?? {};
    // The button that had the focus is about to go.
    if (inspector.contains(document.activeElement)) inspector.focus();
    fill(inspector, selected ? nodeDetails(pane.graph, node, (other) => goTo(pane, other)) : lists);
  }

  return h(".graph-view", h(".row.tools", search, compare), drawings, inspector);
}

function matches({ nodes, edges }, query) {
  const wanted = query.trim().toLowerCase();
  const holds = (text) => text.toLowerCase().includes(wanted);
  const makers = new Set(edges.filter(({ tensor }) => holds(tensor)).map(({ from }) => from));
  return nodes.filter((node) => holds(node.op) || holds(node.name) || makers.has(node.id));
}
