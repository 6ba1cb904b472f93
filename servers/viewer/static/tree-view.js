// Draws the part of a tree that is in view, and moves about in it.

import { createCard } from "./card.js";
import { byId, clamp, fill, onKeys, px, reconcile, set, svg } from "./dom.js";
import { layOut } from "./layout.js";
import { Minimap } from "./minimap.js";
import { lineage, tip } from "./tree.js";

const OVERDRAW = 160;
const REVEAL_MARGIN = 40;
const CORNER = 7;
const DRAG_PIXELS = 4;
// In a larger tree, whole subtrees come between a step and its rivals.
const FOLDED_FROM_NODES = 300;
// Later ones are drawn over earlier ones.
const EDGE_KINDS = ["pruned", "open", "committed", "chosen", "trail", "best"];

export class TreeView {
  #view = byId("tree");
  #minimap = new Minimap(this.#view);
  #onPick;
  #tree = null;
  #layout = null;
  #selected = null;
  #trail = new Set();
  #folds = null; // by the tree's size, until the user says

  constructor(onPick) {
    this.#onPick = onPick;
    this.#view.addEventListener("scroll", () => this.#draw());
    new ResizeObserver(() => this.#arrange()).observe(this.#view);
    byId("hide-pruned").addEventListener("change", () => {
      this.#arrange();
      this.#go(lineage(this.#selected).find(this.#layout.has));
    });
    byId("fold").addEventListener("change", ({ target }) => {
      this.#folds = target.checked;
      this.#arrange();
      this.reveal(this.#selected);
    });
    this.#followPointer();
    const inColumn = (step) => {
      const column = this.#layout.columns[this.#selected.depth] ?? [];
      this.#go(column[column.indexOf(this.#selected) + step]);
    };
    onKeys(this.#view, {
      ArrowLeft: () => this.#go(this.#selected.up),
      ArrowRight: () => this.#go(this.#layout.childrenOf(this.#selected)[0]),
      ArrowUp: () => inColumn(-1),
      ArrowDown: () => inColumn(1),
      Home: () => this.#go(this.#tree.root),
      End: () => this.#go(this.#tree.results[0]),
    });
  }

  show(tree, selected) {
    const isNew = tree !== this.#tree;
    [this.#tree, this.#selected, this.#trail] = [tree, selected, new Set(lineage(selected))];
    set(this.#view, { "aria-activedescendant": `node-${selected.node}` });
    byId("fold").checked = this.#folds ?? tree.nodes.length >= FOLDED_FROM_NODES;
    if (isNew || byId("fold").checked) this.#arrange();
    else this.#draw();
  }

  rewind() {
    this.#view.scrollTo(0, 0);
  }

  reveal(node) {
    if (!this.#layout.has(node)) {
      byId("hide-pruned").checked = false;
      this.#arrange();
    }
    const { x, y, width, height } = this.#layout.box(node);
    const view = this.#view;
    const near = (now, start, size, shown) =>
      Math.min(start, clamp(now, start + size + REVEAL_MARGIN - shown, start - REVEAL_MARGIN));
    view.scrollTo(
      near(view.scrollLeft, x, width, view.clientWidth),
      near(view.scrollTop, y, height, view.clientHeight),
    );
    this.#draw();
  }

  #go(node) {
    if (node) this.#onPick(node);
  }

  #followPointer() {
    const view = this.#view;
    let grip = null;
    view.addEventListener("pointerdown", ({ clientX: x, clientY: y, pointerType, target }) => {
      const canDrag = pointerType === "mouse" && target !== view; // not on a scroll bar
      grip = canDrag ? { x, y, left: view.scrollLeft, top: view.scrollTop } : null;
    });
    view.addEventListener("pointermove", ({ clientX, clientY, buttons, pointerId }) => {
      if (!grip || buttons !== 1) return;
      const [dx, dy] = [clientX - grip.x, clientY - grip.y];
      // The capture also keeps the click that ends a drag from picking a node.
      if (Math.hypot(dx, dy) > DRAG_PIXELS) view.setPointerCapture(pointerId);
      if (view.hasPointerCapture(pointerId)) view.scrollTo(grip.left - dx, grip.top - dy);
    });
    view.addEventListener("pointerup", () => (grip = null));
  }

  /** A folded tree keeps its top lane, so unfolding a node never moves it. */
  #shownChildren() {
    const hidesPruned = byId("hide-pruned").checked;
    const unfolded = byId("fold").checked && new Set(lineage(tip(this.#selected)));
    const topLane = unfolded && new Set(lineage(tip(this.#tree.root)));
    return (node) => {
      const children = node.children.filter((child) => !hidesPruned || child.isShownAlways);
      if (!unfolded || unfolded.has(node)) return children;
      return topLane.has(node) ? children.slice(0, 1) : [];
    };
  }

  #arrange() {
    if (!this.#tree) return;
    const layout = layOut(this.#tree, this.#shownChildren(), this.#view.clientWidth);
    this.#layout = layout;
    set(byId("sheet"), { style: { width: px(layout.width), height: px(layout.height) } });
    byId("sheet").classList.toggle("compact", layout.isCompact);
    reconcile(byId("cards"), []);
    this.#minimap.show(layout);
    this.#draw();
  }

  #draw() {
    const layout = this.#layout;
    if (!layout) return;
    const { scrollLeft, scrollTop, clientWidth, clientHeight } = this.#view;
    const area = { x: scrollLeft - OVERDRAW, y: scrollTop - OVERDRAW };
    const [width, height] = [clientWidth + 2 * OVERDRAW, clientHeight + 2 * OVERDRAW];
    const paths = Object.fromEntries(EDGE_KINDS.map((kind) => [kind, new Set()]));
    const nodes = [];
    const firstDepth = Math.max(0, layout.depthAt(area.x));
    for (const column of layout.columns.slice(firstDepth, layout.depthAt(area.x + width) + 2)) {
      for (const node of column) {
        const box = layout.box(node);
        if (box.y + box.height < area.y) continue;
        if (box.y < area.y + height) nodes.push(node);
        if (!node.up) continue;
        const from = layout.box(node.up);
        if (from.y > area.y + height) break;
        paths[this.#edgeKind(node)].add(edge(from, box, area, height, layout.gap));
      }
    }
    fill(
      set(byId("edges"), { width, height, style: { left: px(area.x), top: px(area.y) } }),
      EDGE_KINDS.map((kind) => svg("path", { class: kind, d: [...paths[kind]].join("") })),
    );
    const create = (node) =>
      set(createCard(node, this.#tree, layout), { onclick: () => this.#go(node) });
    reconcile(byId("cards"), nodes, (node) => node, create).forEach((card, i) =>
      set(card, { "aria-selected": nodes[i] === this.#selected }),
    );
    this.#minimap.follow();
  }

  #edgeKind(node) {
    return node.rank === 0 ? "best" : this.#trail.has(node) ? "trail" : node.kind;
  }
}

/** Cut to the area, so that the many edges that pass through it are one and the same. */
function edge(from, to, area, areaHeight, gap) {
  const y = (box) => clamp(box.y + box.height / 2 - area.y, -CORNER, areaHeight + 2 * CORNER);
  const [start, end] = [from.x + from.width - area.x, to.x - area.x];
  if (from.y === to.y) return `M${start} ${y(from)}H${end}`;
  const trunk = end - gap / 2;
  return `M${start} ${y(from)}H${trunk}V${y(to) - CORNER}q0 ${CORNER} ${CORNER} ${CORNER}H${end}`;
}
