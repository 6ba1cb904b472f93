// A node beside the other steps that could have followed its parent.

import { stepLabel } from "./card.js";
import { h } from "./dom.js";
import { score, whole } from "./format.js";
import { highest, isScreenedOut, isStart } from "./tree.js";

const MAX_SHOWN = 40;

export function siblings(node, tree, verdict, onPick) {
  const all = isStart(node) ? node.children : node.up.children;
  if (!all.length) return null;
  const shown = all.filter((each, i) => i < MAX_SHOWN || each === node);
  const columns = columnsOf(shown, tree).map((column) => {
    const best = all.map(column.read).reduce(highest, null);
    return { ...column, best: all.length > 1 ? best : null };
  });
  const head = columns.map(({ name, title = name }) => h("th", { title }, h(".words", name)));
  return [
    h(
      ".heading",
      h("h2", isStart(node) ? "First steps" : "Siblings"),
      h("span.verdict", verdict),
    ),
    h(
      "table.rivals",
      h("thead", h("tr", h("th", "Step"), head)),
      h("tbody", shown.map((each) => line(each, each === node, columns, onPick))),
    ),
    all.length > shown.length && h("p.quiet", `and ${whole(all.length - shown.length)} more`),
  ];
}

function columnsOf(nodes, tree) {
  const names = new Set(nodes.flatMap((node) => Object.keys(node.scores)));
  const parts = [...names].map((name) => ({
    name,
    read: (node) => (Object.hasOwn(node.scores, name) ? node.scores[name] : null),
  }));
  const total = { name: "Score", read: (node) => node.score, isTotal: true };
  const later = { name: "Led to", title: "The best later score", read: (node) => node.bestLater };
  const logprob = { name: "Logprob", read: (node) => node.logprob };
  const isScored = tree.scores.length && nodes.some((node) => node.score !== null);
  return [isScored ? total : logprob, later, ...parts].filter((column) =>
    nodes.some((node) => column.read(node) !== null),
  );
}

function line(node, isSelected, columns, onPick) {
  const cells = columns.map(({ read, best, isTotal }) => {
    if (isTotal && node.rejected_by) return h("td.quiet", { title: "Rejected" }, "out");
    if (isTotal && isScreenedOut(node)) return h("td.quiet", { title: "Screened out" }, "out");
    const value = read(node);
    return h("td", h(value !== null && value === best ? "span.top" : "span", score(value)));
  });
  return h(
    `tr.${node.kind}`,
    { "aria-current": isSelected, onclick: () => onPick(node) },
    h("th", h(".words", stepLabel(node))),
    cells,
  );
}
