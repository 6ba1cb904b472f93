// Numbers and short texts, as people read them.

const WHOLE = new Intl.NumberFormat("en");
const SHORT = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });

export const whole = (number) => WHOLE.format(number);
export const short = (number) => SHORT.format(number);
export const counted = (number, noun) => `${whole(number)} ${noun}${number === 1 ? "" : "s"}`;
export const percent = (share) => `${Math.round(share * 100)}%`;
export const minus = (number) => String(number).replace(/^-/, "−");
export const dotted = (...parts) => parts.filter(Boolean).join(" · ");

export function score(value) {
  if (value == null) return "–";
  const size = Math.abs(value);
  if (size >= 1e5 || (size && size < 1e-3)) return minus(value.toExponential(1));
  return minus(value.toFixed(size >= 1000 ? 0 : size && size < 0.1 ? 3 : 2));
}

export const change = (value) => (value > 0 ? "+" : "") + score(value);

export function duration(seconds) {
  if (seconds < 100) return `${Math.round(seconds)} s`;
  const minutes = Math.round(seconds / 60);
  return minutes < 100 ? `${minutes} min` : `${Math.floor(minutes / 60)} h ${minutes % 60} min`;
}

export function scoreRange({ low, high }) {
  if (low == null) return high == null ? "any" : `below ${minus(high)}`;
  return high == null ? `${minus(low)} and up` : `${minus(low)} to ${minus(high)}`;
}

/** The start of a text, with its line breaks as signs. */
export function oneLine(text, maxLength = 240) {
  const start = text.length > maxLength ? `${text.slice(0, maxLength)}…` : text;
  return start.replaceAll("\n", "↵");
}
