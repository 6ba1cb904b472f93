// The open row: its prompt, its tree and the selected node, kept fresh while it can still change.

import { addressOf } from "./address.js";
import { ask, coalesced } from "./api.js";
import { byId, fill, h } from "./dom.js";
import { counted, dotted, oneLine, percent, score, whole } from "./format.js";
import { disclosure, showNode } from "./node-panel.js";
import { TreeView } from "./tree-view.js";
import { buildTree, tip } from "./tree.js";

const KINDS = ["chosen", "committed", "open", "pruned"];
// Browsers limit how often the address may change, and a held key would reach that.
const ADDRESS_DELAY_MS = 150;

export class RowPanel {
  #view = new TreeView((node) => this.#pick(node));
  #row = null;
  #picked = null; // the id of the node that the user chose, if any
  #shown = null;
  #status = null;
  #timer;

  constructor() {
    byId("results").addEventListener("change", ({ target }) => {
      this.#pick(this.#shown.tree.results[target.value]);
    });
    showMessage("No rows yet", "They will appear here as the run starts on them.");
  }

  open(row, node) {
    clearTimeout(this.#timer);
    [this.#row, this.#picked] = [row, node];
    if (row !== this.#shown?.row) this.#load();
    else if (this.#shown.tree) this.#select(true);
  }

  async refresh(status, before) {
    const isFirstJob = status.job && !this.#status?.job;
    this.#status = status;
    if (isFirstJob && this.#shown?.tree) this.#select(false);
    if (this.#row === null) return;
    // A finished row changes only if it is dropped, which starts a new epoch.
    const stamp = (each) =>
      this.#shown.record ? each?.epoch : [each?.version, each?.state, each?.pulse?.time].join();
    if (this.#shown?.row !== this.#row || stamp(status) !== stamp(before)) await this.#load();
  }

  #load = coalesced(async () => {
    const row = this.#row;
    const found = await ask(`rows/${row}`);
    if (found === undefined || row !== this.#row) return;
    const isAnotherRow = row !== this.#shown?.row;
    // Only a few unfinished rows are reported, and one that drops out is still worth seeing.
    const isRunning = this.#status?.state === "running";
    if (!found && !isAnotherRow && this.#shown.tree?.isLive && isRunning) return;
    const record = found?.record ?? null;
    const tree = found?.tree ? buildTree(found.tree) : null;
    this.#shown = { row, record, tree };
    showTitle(row, record, tree);
    fill(byId("prompt"), found?.tree?.prompt);
    if (!tree) {
      if (record) showMessage("This row failed", record.error, record.input);
      else showMessage("This row has not finished", "It will appear here if the run reaches it.");
      return;
    }
    showMessage(null);
    showToolbar(tree, record);
    if (isAnotherRow) this.#view.rewind();
    this.#select(isAnotherRow && this.#picked !== null);
  });

  #pick(node) {
    this.#picked = node.node;
    this.#select(true);
    clearTimeout(this.#timer);
    const address = addressOf(this.#shown.row, node.node);
    this.#timer = setTimeout(() => history.replaceState(null, "", address), ADDRESS_DELAY_MS);
  }

  #select(reveals) {
    const { tree } = this.#shown;
    const node = tree.byId.get(this.#picked) ?? tree.results[0] ?? tip(tree.root);
    this.#view.show(tree, node);
    byId("results").value = node.result ?? "";
    showNode(node, tree, this.#status?.job, (each) => this.#pick(each));
    if (!reveals) return;
    this.#view.reveal(node);
    const table = byId("siblings");
    if (table.scrollHeight > table.clientHeight) {
      table.querySelector("[aria-current=true] th")?.scrollIntoView({ block: "nearest" });
    }
  }
}

function showMessage(title, text, input) {
  byId("search-tree").hidden = byId("node").hidden = Boolean(title);
  fill(
    byId("message"),
    h("h2", title),
    h("p.text", text),
    input !== undefined && [h("h2", "Input"), h("pre.text", JSON.stringify(input, null, 2))],
  ).hidden = !title;
}

function showTitle(row, record, tree) {
  const pair = record?.collaboration;
  const facts = dotted(
    record?.repeat !== undefined && `repeat ${record.repeat} of input row ${record.source_row}`,
    tree && counted(tree.nodes.length - 1, "node"),
    record?.usage.generated_tokens && `${counted(record.usage.generated_tokens, "token")} written`,
    pair && `${percent(pair.routed / pair.tokens)} routed`,
    pair && `${percent(pair.mismatched / pair.tokens)} mismatched`,
  );
  const state = record?.status ?? (tree && "running");
  fill(
    byId("row-title"),
    h("h2", `Row ${row}`),
    state && h(`span.badge.${state}`, record ? state : "in progress"),
    h("span.quiet.line", facts),
    record?.details && disclosure("Details", record.details),
    record && tree && disclosure("Input", record.input),
  );
}

function showToolbar(tree, record) {
  const options = (record?.results ?? []).map((result, i) => {
    const likelihood = result.logprob !== null && `logprob ${score(result.logprob)}`;
    const worth = result.score === null ? likelihood : score(result.score);
    return h("option", { value: i }, dotted(`★${i + 1}`, worth, oneLine(result.text, 60)));
  });
  const title = h("option", { value: "", hidden: "" }, counted(options.length, "result"));
  fill(byId("results"), title, options).hidden = options.length < 2;
  const steps = tree.nodes.slice(1);
  fill(
    byId("legend"),
    KINDS.map((kind) => {
      const count = steps.filter((node) => node.kind === kind).length;
      return count > 0 && h("span", h(`i.swatch.${kind}`), `${whole(count)} ${kind}`);
    }),
  );
}
