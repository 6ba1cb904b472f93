// The list of rows. Only those near the view are fetched, and only those in it are elements.

import { addressOf } from "./address.js";
import { ask, coalesced } from "./api.js";
import { byId, clamp, fill, h, onKeys, px, reconcile, set } from "./dom.js";
import { counted, score } from "./format.js";

const ITEM_HEIGHT = 54;
const MARGIN_ITEMS = 15;
const MAX_FETCHED = 200;
// Browsers cap an element's height. Past this, a pixel of scrolling stands for more than one.
const MAX_HEIGHT = 8e6;

export class RowList {
  #view = byId("list");
  #filters;
  #page = { offset: 0, count: 0, rows: [] };
  #selected = null;

  constructor(filters) {
    this.#filters = filters;
    const onMove = () => {
      const [first, end] = this.#inView(0);
      const { offset, rows } = this.#page;
      if (first < offset || end > offset + rows.length) this.refresh();
      this.#draw();
    };
    this.#view.addEventListener("scroll", onMove);
    new ResizeObserver(onMove).observe(this.#view);
    onKeys(this.#view, { ArrowDown: () => this.move(1), ArrowUp: () => this.move(-1) });
  }

  get firstRow() {
    return this.#page.rows[0]?.row;
  }

  refresh = coalesced(async () => {
    const offset = Math.max(0, this.#inView(0)[0] - MARGIN_ITEMS);
    const numShown = Math.ceil(this.#view.clientHeight / ITEM_HEIGHT);
    const limit = Math.min(MAX_FETCHED, numShown + 2 * MARGIN_ITEMS);
    const page = await ask("rows", { ...this.#filters, offset, limit });
    if (!page) return;
    this.#page = { offset, ...page };
    byId("listed").style.height = px(Math.min(MAX_HEIGHT, page.count * ITEM_HEIGHT));
    fill(byId("count"), page.count ? counted(page.count, "row") : "No rows");
    this.#draw();
  });

  restart() {
    this.#view.scrollTop = 0;
    this.refresh();
  }

  select(row) {
    this.#selected = row;
    this.#draw();
  }

  move(step) {
    const { offset, rows } = this.#page;
    const at = rows.findIndex((each) => each?.row === this.#selected);
    const next = at < 0 ? this.#inView(0)[0] - offset : at + step;
    if (!rows[next]) return;
    const top = (offset + next) * ITEM_HEIGHT;
    const lowest = top + 2 * ITEM_HEIGHT - this.#view.clientHeight;
    this.#view.scrollTop = clamp(this.#position, lowest, top - ITEM_HEIGHT) / this.#scale;
    this.select(rows[next].row);
    location.replace(addressOf(this.#selected));
  }

  get #scale() {
    const [height, shown] = [this.#page.count * ITEM_HEIGHT, this.#view.clientHeight];
    return height > MAX_HEIGHT ? (height - shown) / (MAX_HEIGHT - shown) : 1;
  }

  get #position() {
    return this.#view.scrollTop * this.#scale;
  }

  #inView(margin) {
    const end = Math.ceil((this.#position + this.#view.clientHeight) / ITEM_HEIGHT);
    const first = Math.floor(this.#position / ITEM_HEIGHT);
    return [Math.max(0, first - margin), Math.min(this.#page.count, end + margin)];
  }

  #draw() {
    const { offset, rows } = this.#page;
    const [first, end] = this.#inView(3);
    const shift = this.#view.scrollTop - this.#position;
    const shown = rows
      .map((item, i) => ({ item, place: offset + i }))
      .filter(({ item, place }) => item && place >= first && place < end);
    const keyOf = ({ item }) => JSON.stringify(item);
    reconcile(byId("listed"), shown, keyOf, createItem).forEach((link, i) =>
      set(link, {
        "aria-current": shown[i].item.row === this.#selected,
        style: { top: px(shown[i].place * ITEM_HEIGHT + shift), height: px(ITEM_HEIGHT) },
      }),
    );
  }
}

function createItem({ item }) {
  const marked = ([before, match, after]) => [before, match && h("mark", match), after];
  // The focus stays on the list, since an item that is scrolled away is removed.
  const onclick = () => byId("list").focus();
  return h(
    "a.item",
    { href: addressOf(item.row), tabindex: -1, onclick },
    h(".line", marked(item.input)),
    item.status === "ok" ? h("b", score(item.score)) : h(`span.${item.status}`, item.status),
    h(".line.quiet", marked(item.output)),
    h("span.quiet.number", `#${item.row}`),
  );
}
