// A node's whole response so far, step by step.

import { h } from "./dom.js";
import { routedText } from "./routing.js";
import { lineage } from "./tree.js";

export function response(node, onPick) {
  const steps = [];
  let end = Infinity;
  for (const each of lineage(node)) {
    if (end > each.keep) {
      // `keep` counts code points, as Python does.
      const text = [...each.text].slice(0, end - each.keep).join("");
      const words = routedText(text, each);
      const onclick = () => getSelection().isCollapsed && onPick(each);
      if (text) steps.push(each === node ? h("mark", words) : h("span.earlier", { onclick }, words));
      end = each.keep;
    }
  }
  return h(".text.response", steps.length ? steps.reverse() : h("i.quiet", "No text yet"));
}
