// One stage of a graph: its drawing, its folded scopes and its marks.

import { call, download, modelPath } from "../lib/api.js";
import { ask, explain } from "../lib/dialogs.js";
import { fill, h } from "../lib/dom.js";
import { count, sentence } from "../lib/format.js";
import { parseExactly } from "../lib/json.js";
import { button, empty, field, iconButton, loading, segments, select } from "../lib/widgets.js";
import { pictureOf } from "./picture.js";
import { Viewport } from "./viewport.js";

const STAGES = ["source", "imported", "optimized"];
const FILE_FORMATS = ["svg", "png", "pdf", "dot", "json"];

export class Pane {
  /** The stage's JSON, which unlike the drawing is never folded. */
  graph = { nodes: [], edges: [] };
  stage;
  #status;
  #events;
  #viewport = new Viewport("Graph", (target) => this.#pick(target));
  #cover = h(".cover");
  #trail = h(".row.trail");
  #size = h("small.grow");
  /** The scopes that were opened, from the outermost in. */
  #scopes = [];
  #boxes = new Map();
  #loading = new AbortController();

  /** `events` has `onChange()` and `onSelect(pane, node)`. */
  constructor(status, stage, events) {
    this.#status = status;
    this.#events = events;
    const stages = segments("Stage", STAGES, (chosen) => this.#load(chosen), stage);
    const header = h(
      "header.row",
      stages,
      this.#size,
      iconButton("Export", () => this.#askToExport(), "download"),
    );
    this.element = h(
      "section.pane",
      header,
      h(".stage", this.#viewport.element, this.#trail, this.#cover),
    );
  }

  /** Give `name` as a class to the boxes of these nodes, and to no others. */
  mark(name, nodes) {
    const wanted = new Set(nodes.map(({ id }) => `node-${id}`));
    for (const [id, box] of this.#boxes) box.classList.toggle(name, wanted.has(id));
  }

  async reveal({ id }) {
    const box = this.#boxes.get(`node-${id}`);
    if (box) this.#viewport.bringIntoView(box);
    else await this.#draw([], id);
  }

  #load(stage) {
    this.stage = stage;
    this.graph = { nodes: [], edges: [] };
    this.#size.textContent = "";
    // Later, because the first load happens while the pane is being made.
    queueMicrotask(this.#events.onChange);
    this.#draw([]);
  }

  #path(query) {
    return modelPath(this.#status, "graph", { stage: this.stage, ...query });
  }

  async #readGraph(signal) {
    return parseExactly((await call(this.#path({}), { signal })).responseText);
  }

  async #draw(scopes, reveal) {
    this.#loading.abort();
    const { signal } = (this.#loading = new AbortController());
    this.#scopes = scopes;
    this.#boxes.clear();
    this.#drawTrail();
    fill(this.#cover, loading());
    try {
      const [graph, drawing] = await Promise.all([
        this.graph.nodes.length ? this.graph : this.#readGraph(signal),
        call(this.#path({ format: "svg", scope: scopes.at(-1)?.scope, reveal }), { signal }),
      ]);
      this.graph = graph;
      this.#size.textContent = count(graph.nodes.filter(({ kind }) => kind === "op").length, "op");
      this.#show(pictureOf(drawing.responseXML), reveal);
      fill(this.#cover);
    } catch (error) {
      if (signal.aborted) return;
      const absent =
        error.status === 404 && empty(`No ${this.stage} graph`, sentence(error.message));
      fill(this.#cover, absent || explain(error));
    }
    this.#events.onChange();
  }

  #show(picture, reveal) {
    const boxes = [...picture.element.querySelectorAll(".node")];
    this.#boxes = new Map(boxes.map((box) => [box.dataset.id, box]));
    const first = (selector) => picture.element.querySelector(selector);
    this.#viewport.show(
      picture,
      this.#boxes.get(`node-${reveal}`) ?? first(".culprit") ?? first(".node.input") ?? boxes[0],
    );
  }

  #pick(target) {
    const box = target.closest(".node");
    const [kind, number] = box?.dataset.id.split("-") ?? [];
    if (kind === "scope") {
      const label = box.querySelector("text").textContent;
      this.#draw([...this.#scopes, { scope: number, label }]);
    } else {
      const node = this.graph.nodes.find(({ id }) => id === Number(number));
      this.#events.onSelect(this, node);
    }
  }

  #drawTrail() {
    const labels = ["Whole graph", ...this.#scopes.map(({ label }) => label)];
    const back = (label, depth) => button(label, () => this.#draw(this.#scopes.slice(0, depth)));
    fill(this.#trail, this.#scopes.length > 0 && labels.map(back));
  }

  #askToExport() {
    const format = select(FILE_FORMATS, "svg", { autofocus: true });
    const submit = () => {
      const path = this.#path({ format: format.value, scope: this.#scopes.at(-1)?.scope });
      return download(path, `${this.#status.name}-${this.stage}.${format.value}`);
    };
    ask({
      title: `Export the ${this.stage} graph`,
      content: field("Format", format),
      action: "Download",
      submit,
    });
  }
}
