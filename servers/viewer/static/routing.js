// Which tokens a collaborating pair sent to its large model.

import { h } from "./dom.js";
import { oneLine, whole } from "./format.js";

// From the least that the large model had to do with a token to the most.
const ROUTES = { s: "small model", a: "routed, agreed", m: "routed, mismatched" };
const STRENGTHS = Object.keys(ROUTES);
const MAX_STRIPES = 64;

const strongest = (letters) => STRENGTHS.findLast((letter) => letters.includes(letter));

export function routeStripe(routing) {
  const size = Math.ceil(routing.length / MAX_STRIPES);
  const groups = routing.match(new RegExp(`.{1,${size}}`, "g"));
  return h(".stripe", groups.map((letters) => h(`i.route-${strongest(letters)}`)));
}

/** The step's tokens as the models saw them, with those that are not in its text. */
export function routedTokens({ routing, pieces }) {
  const letters = [...routing];
  const counts = Object.entries(ROUTES).map(([letter, name]) => {
    const count = letters.filter((each) => each === letter).length;
    return h("span", h(`i.swatch.route-${letter}`), `${whole(count)} ${name}`);
  });
  const tokens = letters.map((letter, i) =>
    h(`span.route-${letter}`, { title: ROUTES[letter] }, oneLine(pieces?.[i] || "·")),
  );
  return [h(".tokens", tokens), h(".key.quiet", counts)];
}

/**
 * `text`, which begins the node's own, with each stretch marked by its route. A piece that is not
 * there is part of a character, or ends the response; it counts for the text up to the next one.
 */
export function routedText(text, { routing, pieces }) {
  if (!routing || !pieces) return text;
  const spans = [];
  let [at, unplaced] = [0, ""];
  const take = (end, letter) => {
    if (end > at) spans.push(h(`span.route-${letter}`, text.slice(at, end)));
    at = end;
  };
  pieces.forEach((piece, i) => {
    const found = piece ? text.indexOf(piece, at) : -1;
    if (found < 0 || (found > at && !unplaced && i > 0)) {
      unplaced += routing[i];
      return;
    }
    take(found, strongest(unplaced || routing[i]));
    take(found + piece.length, routing[i]);
    unplaced = "";
  });
  take(text.length, strongest(unplaced || "s"));
  return spans;
}
