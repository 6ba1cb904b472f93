// Builds the page. Every string goes through `printable` and becomes a text node, never markup.

// Control characters other than tab and newline, and the marks that reorder a line.
const UNSAFE = /[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]/g;

export function printable(text) {
  return text.replace(UNSAFE, (mark) => `\\u${mark.charCodeAt(0).toString(16).padStart(4, "0")}`);
}

export const byId = (id) => document.getElementById(id);

/** `h("span.quiet", {title}, "text", [child])`. Children that are null or false are left out. */
export function h(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag || "div");
  if (classes.length) element.className = classes.filter(Boolean).join(" ");
  if (children[0]?.constructor === Object) set(element, children.shift());
  return fill(element, children);
}

export function svg(tag, attributes, ...children) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  return fill(set(element, attributes), children);
}

export function set(element, { style = {}, ...attributes }) {
  for (const [name, value] of Object.entries(style)) element.style.setProperty(name, value);
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") element.addEventListener(name.slice(2), value);
    else if (value != null) element.setAttribute(name, printable(String(value)));
  }
  return element;
}

export function fill(element, ...children) {
  const fragment = new DocumentFragment();
  for (const child of children.flat(Infinity)) {
    if (child instanceof Node) fragment.append(child);
    else if (child != null && child !== false) fragment.append(printable(String(child)));
  }
  element.replaceChildren(fragment);
  return element;
}

const keptChildren = new WeakMap();

/**
 * Give `parent` a child for each item, and return them. One whose key was there before is kept, so
 * that an update does not swallow a click, or take away the focus or a tooltip.
 */
export function reconcile(parent, items, keyOf, create) {
  const before = keptChildren.get(parent) ?? new Map();
  const now = new Map();
  for (const item of items) {
    const key = keyOf(item);
    now.set(key, before.get(key) ?? create(item));
  }
  for (const [key, child] of before) if (!now.has(key)) child.remove();
  let next = parent.firstChild;
  for (const child of now.values()) {
    if (child === next) next = next.nextSibling;
    else parent.insertBefore(child, next);
  }
  keptChildren.set(parent, now);
  return [...now.values()];
}

/** Handle these plain keys, and leave chords to the browser. */
export function onKeys(element, actions) {
  element.addEventListener("keydown", (event) => {
    const isChord = event.ctrlKey || event.metaKey || event.altKey;
    if (isChord || event.target.matches("input[type=search], select")) return;
    if (!Object.hasOwn(actions, event.key)) return;
    event.preventDefault();
    actions[event.key]();
  });
}

export const px = (length) => `${length}px`;
export const clamp = (value, low, high) => Math.max(low, Math.min(high, value));
