// Joins the parts of the page, and keeps them up with the run.

import { addressOf, readAddress } from "./address.js";
import { ask, showProblem } from "./api.js";
import { byId, onKeys } from "./dom.js";
import { filters, showFilters, watchFilters } from "./filters.js";
import { showLiveRows } from "./live-rows.js";
import { showProgress } from "./progress.js";
import { RowList } from "./row-list.js";
import { RowPanel } from "./row-panel.js";

const POLL_MS = 1000;
const INDEXING_POLL_MS = 400;

const list = new RowList(filters);
const panel = new RowPanel();
let status = null;

function followAddress() {
  const { row, node } = readAddress();
  list.select(row);
  showLiveRows(status?.live ?? [], row);
  if (row !== null) panel.open(row, node);
}

async function update() {
  const before = status;
  status = await ask("status");
  if (!status) return;
  showProblem(status.problem);
  showProgress(status);
  showFilters(status);
  showLiveRows(status.live, readAddress().row);
  await Promise.all([
    status.version !== before?.version && list.refresh(),
    panel.refresh(status, before),
  ]);
  const first = list.firstRow ?? status.live[0]?.row;
  if (readAddress().row === null && first !== undefined) location.replace(addressOf(first));
}

async function poll() {
  try {
    if (!document.hidden || !status) await update();
  } finally {
    const isIndexing = status?.state !== "running" && (status?.totals.rows ?? 0) < status?.done;
    setTimeout(poll, isIndexing ? INDEXING_POLL_MS : POLL_MS);
  }
}

watchFilters(() => list.restart());
onKeys(document, {
  "/": () => byId("search").select(),
  j: () => list.move(1),
  k: () => list.move(-1),
});
addEventListener("hashchange", followAddress);
followAddress();
poll();
