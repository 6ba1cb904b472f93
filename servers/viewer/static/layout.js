// Gives each node a column, which is its depth, and a lane.

import { clamp } from "./dom.js";

const PADDING = 16;
const GAP = 24;
const START_WIDTH = 52;
const TOKEN_CHARS = 12;

/**
 * A node shares its lane with its first child, so the chosen path is the top lane. Each such chain
 * takes the highest lane that is free in all its columns. That keeps the steps that lost right
 * under the one that won, and no edges cross.
 */
export function layOut(tree, childrenOf, viewWidth) {
  const columns = [];
  const lanes = new Map();
  const stack = [tree.root];
  let numLanes = 0;
  while (stack.length) {
    const chain = [];
    let lane = 0;
    for (let node = stack.pop(); node; ) {
      const children = childrenOf(node);
      const above = (columns[node.depth] ??= []).at(-1);
      lane = Math.max(lane, above ? lanes.get(above) + 1 : 0);
      chain.push(node);
      for (let i = children.length - 1; i > 0; i--) stack.push(children[i]);
      node = children[0];
    }
    for (const node of chain) {
      lanes.set(node, lane);
      columns[node.depth].push(node);
    }
    numLanes = Math.max(numLanes, lane + 1);
  }

  const numSteps = Math.max(1, tree.root.height);
  const isCompact = tree.nodes.filter(isToken).length > 0.8 * tree.nodes.length;
  const room = viewWidth - 2 * PADDING - START_WIDTH;
  const cardWidth = isCompact ? 150 : clamp(Math.floor(room / numSteps) - GAP, 156, 640);
  const [cardHeight, laneHeight] = isCompact ? [28, 34] : [62, 69];
  const pitch = cardWidth + GAP;
  const left = (depth) => PADDING + (depth && START_WIDTH + GAP + (depth - 1) * pitch);
  return {
    columns,
    childrenOf,
    isCompact,
    gap: GAP,
    width: left(Math.max(1, columns.length - 1)) + cardWidth + PADDING,
    height: numLanes * laneHeight + 2 * PADDING,
    has: (node) => lanes.has(node),
    depthAt: (x) => Math.floor((x - left(1)) / pitch) + 1,
    box: (node) => ({
      x: left(node.depth),
      y: PADDING + lanes.get(node) * laneHeight,
      width: node.depth ? cardWidth : START_WIDTH,
      height: cardHeight,
    }),
  };
}

// Enumerate's results hold their whole text, though each is one token of the tree.
const isToken = (node) => node.tokens === 1 || node.text.length <= TOKEN_CHARS;
