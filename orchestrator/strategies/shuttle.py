"""Shuttle."""

import bisect
import math
from collections import Counter

from loomwork.orchestrator.context import Context
from loomwork.orchestrator.strategies.subtrees import Rounds, in_subtrees
from loomwork.orchestrator.tree import Node


async def shuttle(context: Context) -> list[Node]:
    return await in_subtrees(context, _rounds)


async def _rounds(context: Context, left: int) -> Rounds:
    o = dict(c=2.0, bonus=0.1, div=3, back=2, front=0.0, cap=1) | context.settings.options
    target = math.inf if context.settings.target is None else context.settings.target
    val = lambda n: min(n.value, target)
    L, ds, tries, s1, s2, nf = [[context.root]], [], Counter(), 0.0, 0.0, 0
    w = left / context.steps_left(context.root)
    while left:
        deep, top = len(L) - 1, L[-1]
        leader = max(top, key=lambda n: n.value)
        more = context.steps_left(leader)
        d = max(deep, 1)
        frac = 1 / sum((j / d) ** -o["front"] for j in range(d, deep + more + 1))
        k = max(1, left * frac)
        share = (left + len(top) * (deep > 0)) * frac
        known = len(ds) >= k and ds[0] < ds[-1]
        tau = ds[-math.ceil(len(ds) / k)] if ds else 0
        if tau == -math.inf:
            tau = ds[len(ds) - nf] if nf else 0
        sd = math.sqrt(max(0, s2 / nf - (s1 / nf) ** 2)) if nf else 0
        cand = [
            n
            for l in L[max(1, deep - o["back"]) :]
            for n in l
            if not n.is_screened_out and context.steps_left(n) <= left
        ]
        held = any(n.value >= target for n in cand)
        if held:
            tau = 0
        U = lambda n: (
            val(n) - (tau - o["bonus"] * sd) * n.depth - sd * tries[n] / (o["c"] * w),
            n.depth,
            n.value,
        )
        if not deep:
            best, n = context.root, (1 if target < math.inf else share)
        elif leader.value >= target or not cand:
            best, n = leader, 1
        elif held:
            best = max(cand, key=U)
            n = tries[best] / o["div"]
        elif (not known or deep == 1) and len(top) < share and left > more:
            best = max(L[deep - 1], key=U)
            n = share - len(top) if target == math.inf else len(top) / o["div"]
            if deep > 1:
                n = min(n, max(1, k / o["div"]))
        else:
            best = max(cand, key=U)
            n = (
                len(ds) / (len(ds) - bisect.bisect_left(ds, tau)) / o["div"]
                if known
                else k / o["div"]
            )
        if best.has_ended:
            return
        if best.depth == deep:
            L.append([])
        n = max(1, min(round(n), left - (context.steps_left(best) - 1)))
        left -= n
        tries[best] += n
        children = await context.generate(best, n)
        await context.score(children, keep=1, rivals=L[best.depth + 1])
        L[best.depth + 1] += children
        for ch in children if best.depth else ():
            x = val(ch) - val(best)
            bisect.insort(ds, x)
            if x > -math.inf:
                s1 += x
                s2 += x * x
                nf += 1
        yield [n for n in L[-1] if not n.is_screened_out]
