// The selected node: its text, its scores, and how it stood among its siblings.

import { byId, fill, h } from "./dom.js";
import { change, counted, dotted, percent, score } from "./format.js";
import { response } from "./response.js";
import { routedTokens } from "./routing.js";
import { siblings } from "./siblings.js";
import { verdict } from "./verdict.js";

const DOUBTFUL_COVERAGE = 0.5;

export function showNode(node, tree, job, onPick) {
  const facts = dotted(
    node.up && `step ${node.depth}`,
    node.tokens && counted(node.tokens, "token"),
    node.tokens && node.logprob !== null && `logprob ${score(node.logprob)}`,
    node.finish && `finish: ${node.finish}`,
  );
  const text = response(node, onPick);
  fill(
    byId("step"),
    h(
      ".heading",
      h("h2", `Node ${node.node}`),
      h(`span.badge.${node.kind}`, node.result === null ? node.kind : "result"),
      h("span.quiet", facts),
    ),
    text,
    node.truncated && h("p.rejected", "A judge saw only part of this text."),
    node.routing && routedTokens(node),
    scoreTable(node),
    node.columns && disclosure("Columns", node.columns),
    node.details && disclosure("Details", node.details),
  );
  const mark = text.querySelector("mark");
  if (mark) text.scrollTop = mark.offsetTop - text.clientHeight / 2;
  fill(byId("siblings"), siblings(node, tree, verdict(node, job), onPick));
}

export function disclosure(title, value) {
  return h("details", h("summary", title), h("pre.text", JSON.stringify(value, null, 2)));
}

function scoreTable(node) {
  const parts = Object.entries(node.scores);
  if (node.score === null && !parts.length) return null;
  const before = new Map(Object.entries(node.up?.scores ?? {}));
  const coverages = new Map(Object.entries(node.coverage));
  const line = (name, value, earlier, coverage) => {
    const gain = value !== null && earlier != null && change(value - earlier);
    const tone = coverage < DOUBTFUL_COVERAGE ? "rejected" : "quiet";
    return h(
      "tr",
      h("th.text", name),
      h("td", h("b", score(value))),
      before.size > 0 && h("td.quiet", gain),
      coverages.size > 0 && h(`td.${tone}`, coverage != null && percent(coverage)),
    );
  };
  const lines = parts.map(([name, value]) =>
    line(name, value, before.get(name), coverages.get(name)),
  );
  const head = h(
    "tr",
    h("th"),
    h("th", "Score"),
    before.size > 0 && h("th", { title: "Since the step before" }, "Change"),
    coverages.size > 0 && h("th", { title: "The share of yes and no in the answer" }, "Coverage"),
  );
  return h(
    "table.parts",
    h("thead", head),
    h("tbody", lines),
    h("tfoot", line("Total", node.score, node.up?.score)),
  );
}
