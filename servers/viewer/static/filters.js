// What the list is narrowed to: the search box, the menus, and a bin of the histogram.

import { byId, fill, h, reconcile, set } from "./dom.js";
import { counted, minus, percent, score, scoreRange } from "./format.js";

const TYPING_MS = 80;
const ANY_SCORE = { low: null, high: null };
// A live index is always a moment behind, which is not worth a notice.
const NOTICED_SHARE = 0.98;

export const filters = { text: "", status: "", sort: "row", ...ANY_SCORE };
let onChange;
let scores = null;

export function watchFilters(listener) {
  onChange = listener;
  let timer;
  byId("search").addEventListener("input", ({ target }) => {
    clearTimeout(timer);
    timer = setTimeout(() => narrow({ text: target.value }), TYPING_MS);
  });
  byId("search").addEventListener("keydown", ({ key }) => {
    if (key === "Enter" || key === "ArrowDown") byId("list").focus();
  });
  for (const name of ["status", "sort"]) {
    byId(name).addEventListener("change", ({ target }) => narrow({ [name]: target.value }));
  }
  byId("range").addEventListener("click", () => narrow(ANY_SCORE));
}

export function showFilters(status) {
  const share = (status.totals.rows ?? 0) / status.done;
  const isBehind = share < (status.state === "running" ? NOTICED_SHARE : 1) && status.done > 1000;
  fill(byId("indexing"), isBehind && `indexing, ${percent(share)}`);
  scores = status.scores;
  showHistogram();
}

function narrow(changes) {
  Object.assign(filters, changes);
  showHistogram();
  onChange();
}

const isPicked = ({ low, high }) => low === filters.low && high === filters.high;

function showHistogram() {
  const isFiltered = !isPicked(ANY_SCORE);
  fill(byId("range"), `score ${scoreRange(filters)} ×`).hidden = !isFiltered;
  byId("scores").hidden = !scores;
  if (!scores) return;
  const { bins, least, median, most } = scores;
  const tallest = Math.max(...bins.map((bin) => bin.count));
  byId("bins").classList.toggle("filtered", isFiltered);
  reconcile(byId("bins"), bins, scoreRange, createBin).forEach((button, i) => {
    const label = `${scoreRange(bins[i])}: ${counted(bins[i].count, "row")}`;
    button.disabled = !bins[i].count;
    set(button, {
      title: label,
      "aria-label": label,
      "aria-pressed": isPicked(bins[i]),
      style: { "--share": bins[i].count / tallest },
    });
  });
  set(fill(byId("median"), `median ${score(median)}`), {
    title: `From ${score(least)} to ${score(most)}`,
  });
  const [first, last] = [bins[0], bins.at(-1)];
  fill(
    byId("axis"),
    h("span", first.low === null ? scoreRange(first) : minus(first.low)),
    h("span", last.high === null ? scoreRange(last) : minus(last.high)),
  );
}

function createBin({ low, high }) {
  const onclick = () => narrow(isPicked({ low, high }) ? ANY_SCORE : { low, high });
  return h("button", { onclick }, h("i"));
}
