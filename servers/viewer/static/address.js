// The row and node in the page's address, as in #row=3&node=17.

export function readAddress() {
  const parameters = new URLSearchParams(location.hash.slice(1));
  const number = (name) => (/^\d{1,15}$/.test(parameters.get(name)) ? +parameters.get(name) : null);
  return { row: number("row"), node: number("node") };
}

export const addressOf = (row, node) => `#row=${row}${node == null ? "" : `&node=${node}`}`;
