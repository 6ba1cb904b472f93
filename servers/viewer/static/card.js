// One node as it is drawn in the tree.

import { h, px } from "./dom.js";
import { counted, oneLine, score, short } from "./format.js";
import { routeStripe } from "./routing.js";
import { isScreenedOut, isStart } from "./tree.js";

export function createCard(node, tree, layout) {
  const { x, y, width, height } = layout.box(node);
  const attributes = {
    id: `node-${node.node}`,
    role: "treeitem",
    "aria-level": node.depth + 1,
    title: oneLine(node.text, 1000) || null,
    style: { left: px(x), top: px(y), width: px(width), height: px(height) },
  };
  if (isStart(node)) return h(`.card.start.${node.kind}`, attributes, stepLabel(node));
  const isResult = node.result !== null;
  const isFolded = node.numBelow > 0 && !layout.childrenOf(node).length;
  const showsLogprob = !tree.scores.length && node.tokens > 0 && node.logprob !== null;
  const hidden = `${counted(node.numBelow, "hidden node")} after this one`;
  return h(
    `.card.${node.kind}`,
    attributes,
    h(".words", stepLabel(node)),
    h(
      ".foot",
      isFolded && h("span.more", { title: hidden }, `+${short(node.numBelow)}`),
      isResult && h("span.star", tree.results.length > 1 ? `★${node.result + 1}` : "★"),
      !layout.isCompact && node.finish && h("span.quiet", node.finish),
      !layout.isCompact && meter(node.score, tree.scores),
      isScreenedOut(node) && h("span.quiet", layout.isCompact ? "out" : "screened out"),
      node.rejected_by && h("span.quiet", layout.isCompact ? "out" : "rejected"),
      node.score !== null && h("b", score(node.score)),
      showsLogprob && h("span.quiet", { title: "The step's logprob" }, score(node.logprob)),
    ),
    node.routing && routeStripe(node.routing),
  );
}

export function stepLabel(node) {
  if (isStart(node)) return h("i.quiet", node.up ? "answers" : "start");
  if (node.text.trim()) return oneLine(node.text);
  const blank = oneLine(node.text).replaceAll(" ", "␣");
  return h("i.quiet", blank || (node.finish ? "end" : "part of a character"));
}

/** Filled from the tree's lowest score to its highest. */
function meter(value, sorted) {
  if (value === null) return h("span.spacer");
  const share = (value - sorted[0]) / (sorted.at(-1) - sorted[0]);
  return h("span.meter", { style: { "--share": Number.isFinite(share) ? share : 1 } });
}
