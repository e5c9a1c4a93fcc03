// Beside the drawing: a list of nodes, or one node with links to its neighbours.

import { h } from "../lib/dom.js";
import { count, number, shape, text } from "../lib/format.js";
import { badge, code, facts, iconButton, note } from "../lib/widgets.js";

const MOST_LISTED = 200;

const nodeButton = (node, choose, detail = node.name) =>
  h(
    "button.node-link",
    { onclick: () => choose(node) },
    h("b", node.op),
    node.culprit && badge("culprit", "failed"),
    h("small", detail),
  );

export function nodeList(title, nodes, choose) {
  const culpritsFirst = nodes.toSorted((a, b) => b.culprit - a.culprit);
  const rest = nodes.length - MOST_LISTED;
  return h(
    "section",
    h("h2", title, h("small", ` ${count(nodes.length, "node")}`)),
    culpritsFirst.slice(0, MOST_LISTED).map((node) => nodeButton(node, choose)),
    rest > 0 && note(`Search to find the other ${number(rest)}.`),
  );
}

export function nodeDetails({ nodes, edges }, node, choose) {
  const byId = new Map(nodes.map((each) => [each.id, each]));
  const links = (own, other) =>
    edges
      .filter((edge) => edge[own] === node.id)
      .slice(0, MOST_LISTED)
      .map((edge) => nodeButton(byId.get(edge[other]), choose, `${edge.tensor} · ${typeOf(edge)}`));
  const attributes = Object.entries(node.attributes);
  const isWeight = ([, value]) => value?.constructor === Object && "shape" in value;
  const weights = attributes.filter(isWeight).map(([name, weight]) => {
    const value = "value" in weight && ` = ${text(weight.value)}`;
    return h("div", code(name), h("small.line", typeOf(weight), value));
  });
  const settings = attributes
    .filter((each) => !isWeight(each))
    .map(([name, value]) => [name, code(text(value))]);
  return [
    h(
      "section",
      h(
        "header.row",
        h("h2.op.grow", node.op),
        node.culprit && badge("culprit", "failed"),
        iconButton("Back to the list", () => choose(), "close"),
      ),
      facts([
        ["Name", node.name && code(node.name)],
        ["Runs on", node.provider],
        ["Step", node.step],
        ["Inside", node.body && `${node.body} of ${byId.get(node.parent)?.op}`],
      ]),
    ),
    part("Attributes", settings.length ? [facts(settings)] : []),
    part("Weights", weights),
    part("Inputs", links("to", "from")),
    part("Outputs", links("from", "to")),
  ];
}

const typeOf = (tensor) =>
  `${tensor.datatype ?? ""} ${tensor.shape ? shape(tensor.shape) : "shape unknown"}`.trim();
const part = (title, content) => content.length > 0 && h("section", h("h3", title), content);
