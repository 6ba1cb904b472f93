// A node's whole response so far, step by step.

import { h } from "./dom.js";
import { routedText } from "./routing.js";
import { lineage } from "./tree.js";

// Thousands of elements are slow to lay out, so steps further back than this are plain text.
const MAX_LINKED_STEPS = 200;

export function response(node, onPick) {
  const steps = [];
  const wrap = (words, step) => {
    if (step === node) return h("mark", words);
    const onclick = () => getSelection().isCollapsed && onPick(step);
    return steps.length < MAX_LINKED_STEPS ? h("span.earlier", { onclick }, words) : words;
  };
  let end = Infinity;
  for (const each of lineage(node)) {
    if (end > each.keep) {
      // `keep` counts code points, as Python does.
      const text = [...each.text].slice(0, end - each.keep).join("");
      if (text) steps.push(wrap(routedText(text, each), each));
      end = each.keep;
    }
  }
  const whole = h(".text.response", steps.length ? steps.reverse() : h("i.quiet", "No text"));
  whole.normalize();
  return whole;
}
