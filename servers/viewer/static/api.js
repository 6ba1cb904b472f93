// Asks the viewer's server, and says so on the page when that fails.

import { byId, fill } from "./dom.js";

export function showProblem(message) {
  fill(byId("problem"), message).hidden = !message;
}

/** An id may have more digits than a number holds. Such a value is only for showing as JSON. */
function keepDigits(key, value, context) {
  if (typeof value !== "number") return value;
  const isRounded = Math.abs(value) > Number.MAX_SAFE_INTEGER && /^-?\d+$/.test(context?.source);
  return isRounded ? JSON.rawJSON(context.source) : value;
}

function parse(text) {
  return JSON.parse(text, /[:,[]-?\d{16}/.test(text) ? keepDigits : undefined); // which is slow
}

/** Undefined if there was no answer. */
export async function ask(path, parameters = {}) {
  const given = Object.entries(parameters).filter(([, value]) => value != null && value !== "");
  try {
    const response = await fetch(`api/${path}?${new URLSearchParams(given)}`);
    if (response.ok) return parse(await response.text());
    showProblem(await response.text());
  } catch {
    showProblem("The viewer does not answer. This page will catch up when it is back.");
  }
  return undefined;
}

/** Calls that come while `work` is under way make it run once more, so none pile up. */
export function coalesced(work) {
  let running = null;
  let isWanted = false;
  async function run() {
    try {
      while (isWanted) {
        isWanted = false;
        await work();
      }
    } finally {
      running = null;
    }
  }
  return () => {
    isWanted = true;
    return (running ??= run());
  };
}
