// A row's tree, linked up and ranked. Trees can be thousands deep, so nothing here recurses.

/**
 * Each node gains `up`, `children` (the chosen first), `depth`, `result` (its place among the
 * results), `rank` (the best such place at or under it), `bestLater` (the best score under it),
 * `height`, `numBelow` and `kind`.
 */
export function buildTree({ nodes, results }) {
  const byId = new Map();
  // A node is listed after its parent.
  for (const node of nodes) {
    const up = byId.get(node.parent) ?? null;
    const depth = up ? up.depth + 1 : 0;
    Object.assign(node, { up, depth, children: [], result: null, rank: Infinity });
    Object.assign(node, { bestLater: null, height: 0, numBelow: 0 });
    up?.children.push(node);
    byId.set(node.node, node);
  }
  const chosen = results.map((id) => byId.get(id));
  chosen.forEach((node, place) => (node.result ??= node.rank = place));

  const isLive = !results.length;
  for (const node of nodes.toReversed()) {
    const { up } = node;
    node.isShownAlways ||= node.rank < Infinity || node.state !== "pruned";
    node.children.sort((a, b) => compare(a, b, isLive));
    if (!up) continue;
    up.rank = Math.min(up.rank, node.rank);
    up.height = Math.max(up.height, node.height + 1);
    up.numBelow += node.numBelow + 1;
    up.bestLater = highest(up.bestLater, highest(node.score, node.bestLater));
    up.isShownAlways ||= node.isShownAlways;
  }
  for (const node of nodes) {
    // Propose commits the best answer under a result.
    const isUnderResult = node.up && (node.up.result !== null || node.up.isAnswer);
    node.isAnswer = isUnderResult && node.state === "committed" && node.rank === Infinity;
    if (node.isAnswer) node.rank = node.up.rank;
    node.kind = node.rank < Infinity ? "chosen" : node.state;
  }
  const scores = nodes.flatMap((node) => node.score ?? []).sort((a, b) => a - b);
  return { root: nodes[0], nodes, byId, results: chosen, isLive, scores };
}

export function lineage(node) {
  const nodes = [];
  for (let each = node; each; each = each.up) nodes.push(each);
  return nodes;
}

/** Where the first children lead. */
export function tip(node) {
  let end = node;
  while (end.children.length) end = end.children[0];
  return end;
}

export const isScreenedOut = (node) =>
  node.score === null && !node.rejected_by && Object.keys(node.scores).length > 0;

/** The root, or in propose the place at which the answers to a candidate begin. */
export const isStart = (node) =>
  !node.up || !(node.keep || node.tokens || node.finish || node.text);

export const highest = (a, b) => (a === null ? b : b === null ? a : Math.max(a, b));

function compare(a, b, isLive) {
  const order = (key) => (key(a) === key(b) ? 0 : key(a) > key(b) ? -1 : 1);
  return (
    order((node) => -node.rank) ||
    order((node) => ["pruned", "open", "committed"].indexOf(node.state)) ||
    (isLive && order((node) => node.height)) ||
    order((node) => node.score ?? -Infinity) ||
    order((node) => node.logprob ?? -Infinity) ||
    a.node - b.node
  );
}
