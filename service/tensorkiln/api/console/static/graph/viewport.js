// Pans and zooms a picture, by mouse, touch and keyboard.

import { fill, h, svg } from "../lib/dom.js";
import { iconButton } from "../lib/widgets.js";

const [LEAST_SCALE, READABLE_SCALE, NATURAL_SCALE, MOST_SCALE] = [0.01, 0.9, 1.4, 4];
const [MARGIN, KEY_STEP, ZOOM_STEP] = [24, 60, 1.3];
// A press that moves further than this is a drag.
const CLICK_PIXELS = 4;

export class Viewport {
  #layer = svg("g.layer");
  #canvas;
  #picture;
  #view = { x: 0, y: 0, scale: 1 };
  #pointers = new Map();
  #press;
  /** Places the picture again when the canvas is resized, until the user has moved it. */
  #place;

  /** `onPick` is called with the element that was clicked. */
  constructor(label, onPick) {
    this.#canvas = svg(
      "svg.canvas",
      {
        tabindex: 0,
        role: "application",
        "aria-label": `${label}. Arrow keys pan, plus and minus zoom, 0 fits.`,
        onwheel: (event) => this.#wheel(event),
        onkeydown: (event) => this.#key(event),
        onpointerdown: (event) => this.#down(event),
        onpointermove: (event) => this.#move(event),
        onpointerup: () => this.#press?.travel < CLICK_PIXELS && onPick(this.#press.target),
        onlostpointercapture: ({ pointerId }) => this.#pointers.delete(pointerId),
      },
      this.#layer,
    );
    const controls = h(
      ".zoom",
      iconButton("Zoom in", () => this.#zoom(ZOOM_STEP), "plus"),
      iconButton("Zoom out", () => this.#zoom(1 / ZOOM_STEP), "minus"),
      iconButton("Fit", () => this.#fit(LEAST_SCALE), "fit"),
    );
    this.element = h(".viewport", this.#canvas, controls);
    new ResizeObserver(() => this.#place?.()).observe(this.element);
  }

  /** Start at a size that can be read, at `focus` or else at the top. */
  show(picture, focus) {
    this.#picture = picture;
    fill(this.#layer, picture.element);
    const place = () => {
      this.#fit(READABLE_SCALE);
      this.bringIntoView(focus);
      this.#place = place;
    };
    place();
  }

  bringIntoView(element) {
    if (!element) return;
    if (this.#view.scale < READABLE_SCALE) this.#zoom(READABLE_SCALE / this.#view.scale);
    const [box, frame] = [element.getBoundingClientRect(), this.#frame];
    const offset = (low, high) =>
      box[low] >= frame[low] && box[high] <= frame[high]
        ? 0
        : (frame[low] + frame[high] - box[low] - box[high]) / 2;
    this.#pan(offset("left", "right"), offset("top", "bottom"));
  }

  get #frame() {
    return this.element.getBoundingClientRect();
  }

  #set(view) {
    const { x, y, scale } = (this.#view = view);
    this.#layer.setAttribute("transform", `translate(${x} ${y}) scale(${scale})`);
    this.#place = undefined;
  }

  #fit(least) {
    if (!this.#picture) return;
    const [frame, { width, height }] = [this.#frame, this.#picture];
    const fitting = Math.min(
      (frame.width - 2 * MARGIN) / width,
      (frame.height - 2 * MARGIN) / height,
    );
    const scale = Math.min(Math.max(fitting, least), NATURAL_SCALE);
    const y = Math.max((frame.height - height * scale) / 2, MARGIN);
    this.#set({ x: (frame.width - width * scale) / 2, y, scale });
  }

  #pan(right, down) {
    const { x, y, scale } = this.#view;
    this.#set({ x: x + right, y: y + down, scale });
  }

  /** The point under `pointer`, or else the middle, stays where it is. */
  #zoom(wanted, pointer) {
    const [{ x, y, scale }, frame] = [this.#view, this.#frame];
    const factor = Math.min(Math.max(scale * wanted, LEAST_SCALE), MOST_SCALE) / scale;
    const left = pointer ? pointer.clientX - frame.left : frame.width / 2;
    const top = pointer ? pointer.clientY - frame.top : frame.height / 2;
    this.#set({
      x: left + (x - left) * factor,
      y: top + (y - top) * factor,
      scale: scale * factor,
    });
  }

  #wheel(event) {
    event.preventDefault();
    // A pinch on a trackpad arrives as a wheel event with Ctrl held.
    if (event.ctrlKey || event.metaKey)
      this.#zoom(Math.exp(-Math.max(-25, Math.min(event.deltaY, 25)) / 100), event);
    else this.#pan(-event.deltaX, -event.deltaY);
  }

  #key(event) {
    const action = {
      ArrowLeft: () => this.#pan(KEY_STEP, 0),
      ArrowRight: () => this.#pan(-KEY_STEP, 0),
      ArrowUp: () => this.#pan(0, KEY_STEP),
      ArrowDown: () => this.#pan(0, -KEY_STEP),
      "+": () => this.#zoom(ZOOM_STEP),
      "=": () => this.#zoom(ZOOM_STEP),
      "-": () => this.#zoom(1 / ZOOM_STEP),
      0: () => this.#fit(LEAST_SCALE),
    }[event.key];
    if (!action || event.ctrlKey || event.metaKey || event.altKey) return;
    event.preventDefault();
    action();
  }

  #down(event) {
    if (event.button !== 0) return void (this.#press = undefined);
    this.#press = this.#pointers.size ? undefined : { target: event.target, travel: 0 };
    this.#pointers.set(event.pointerId, event);
    this.#canvas.setPointerCapture(event.pointerId);
  }

  #move(event) {
    const before = this.#pointers.get(event.pointerId);
    if (!before) return;
    this.#pointers.set(event.pointerId, event);
    const other = [...this.#pointers.values()].find((pointer) => pointer !== event);
    if (other) return this.#zoom(distance(event, other) / distance(before, other) || 1, other);
    if (this.#press) this.#press.travel += distance(event, before);
    this.#pan(event.clientX - before.clientX, event.clientY - before.clientY);
  }
}

const distance = (a, b) => Math.hypot(a.clientX - b.clientX, a.clientY - b.clientY);
