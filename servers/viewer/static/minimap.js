// The whole tree in a corner, when much of it is out of view. Dragging on it moves the view.

import { byId, set } from "./dom.js";

const [WIDTH, HEIGHT] = [56, 96];
const SHOWN_FROM_VIEWS = 1.6;
const COLOURS = {
  pruned: "--line-strong",
  open: "--quiet",
  committed: "--accent",
  chosen: "--accent",
};

export class Minimap {
  #map = byId("minimap");
  #view;
  #layout = null;

  constructor(view) {
    this.#view = view;
    const moveTo = (event) => {
      if (event.buttons !== 1) return;
      this.#map.setPointerCapture(event.pointerId);
      const { left, top } = this.#map.getBoundingClientRect();
      view.scrollTo(
        ((event.clientX - left) / WIDTH) * view.scrollWidth - view.clientWidth / 2,
        ((event.clientY - top) / HEIGHT) * view.scrollHeight - view.clientHeight / 2,
      );
    };
    set(this.#map, { onpointerdown: moveTo, onpointermove: moveTo });
    matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => {
      if (this.#layout) this.show(this.#layout);
    });
  }

  show(layout) {
    this.#layout = layout;
    const { clientWidth, clientHeight, scrollWidth, scrollHeight } = this.#view;
    const numViews = Math.max(layout.width / clientWidth, layout.height / clientHeight);
    this.#map.hidden = numViews < SHOWN_FROM_VIEWS;
    if (this.#map.hidden) return;
    const canvas = this.#map.querySelector("canvas");
    set(canvas, { style: { width: `${WIDTH}px`, height: `${HEIGHT}px` } });
    canvas.width = WIDTH * devicePixelRatio;
    canvas.height = HEIGHT * devicePixelRatio;
    const [scaleX, scaleY] = [canvas.width / scrollWidth, canvas.height / scrollHeight];
    const context = canvas.getContext("2d");
    const nodes = layout.columns.flat();
    for (const [kind, colour] of Object.entries(COLOURS)) {
      context.fillStyle = getComputedStyle(canvas).getPropertyValue(colour);
      for (const node of nodes.filter((each) => each.kind === kind)) {
        const { x, y, width, height } = layout.box(node);
        const size = [Math.max(1.5, width * scaleX), Math.max(1.5, height * scaleY * 0.85)];
        context.fillRect(x * scaleX, y * scaleY, ...size);
      }
    }
  }

  follow() {
    const view = this.#view;
    set(this.#map.querySelector("i"), {
      style: {
        left: `${(100 * view.scrollLeft) / view.scrollWidth}%`,
        top: `${(100 * view.scrollTop) / view.scrollHeight}%`,
        width: `${(100 * view.clientWidth) / view.scrollWidth}%`,
        height: `${(100 * view.clientHeight) / view.scrollHeight}%`,
      },
    });
  }
}
