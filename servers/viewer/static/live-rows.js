// Links to the rows whose trees are still growing.

import { addressOf } from "./address.js";
import { byId, h, reconcile, set } from "./dom.js";

export function showLiveRows(live, selected) {
  byId("live").hidden = !live.length;
  const create = ({ row, input }) => h("a.chip", { href: addressOf(row), title: input }, `#${row}`);
  reconcile(byId("live-rows"), live, ({ row }) => row, create).forEach((link, i) =>
    set(link, { "aria-current": live[i].row === selected }),
  );
}
