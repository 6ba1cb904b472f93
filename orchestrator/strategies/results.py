"""Chooses a row's results, and keeps them from being near-copies of each other."""

from collections.abc import Iterable

from loomwork.orchestrator.context import Context
from loomwork.orchestrator.settings.search import SearchSettings
from loomwork.orchestrator.tree import Node


def by_score(nodes: Iterable[Node]) -> list[Node]:
    """The best first, and of equals the oldest."""
    return sorted(nodes, key=lambda node: (-node.value, node.id))


def distinct(ranked: Iterable[Node], count: int, diversity: float) -> list[Node]:
    """The first `count` that are no copy of one before them, or as many as there are."""
    picks: dict[str, Node] = {}
    shortest_below: dict[Node, int] = {}  # for each ancestor of a pick, in tokens
    for node in ranked:
        if count == 1:
            return [node]
        forks = (each for each in node.lineage() if each in shortest_below)
        if shortest_below and (fork := next(forks, None)):
            length = min(node.num_tokens, shortest_below[fork])
            if fork.num_tokens > (1 - diversity) * length:
                continue
        if picks.setdefault(node.text, node) is not node:
            continue
        if len(picks) == count:
            break
        for each in node.lineage() if diversity else ():
            shortest_below[each] = min(shortest_below.get(each, node.num_tokens), node.num_tokens)
    return list(picks.values())


def varied(ranked: Iterable[Node], settings: SearchSettings, count: int) -> list[Node]:
    """`count` nodes, of which the first `results` are far apart. Copies only make up the number."""
    ranked = list(ranked)
    if not settings.diversity:
        return ranked[:count]
    picks = distinct(ranked, min(count, settings.results), settings.diversity)
    if len(picks) < count:
        picks = distinct(picks + ranked, count, diversity=0)
    return list(dict.fromkeys(picks + ranked))[:count]


def at_target(context: Context) -> list[Node]:
    """The results, once enough whole responses have reached `target`, and none before."""
    settings = context.settings
    if len(context.on_target) < settings.results:
        return []
    good = by_score(context.on_target)
    if settings.diversity:
        good = distinct(good, settings.results, settings.diversity)
    return good[: settings.results] if len(good) >= settings.results else []


def finalists(context: Context, running: Iterable[Node] = ()) -> list[Node]:
    """The best whole responses or nodes still running. Other leaves make up the number."""
    running = set(running)
    nodes = by_score(node for node in context.nodes[1:] if not node.is_screened_out)
    first = [node for node in nodes if node.has_ended or node in running]
    others = [node for node in nodes if not (node.has_ended or node in running or node.children)]
    others.sort(key=lambda node: -node.depth)
    ranked = sorted(first + others, key=lambda node: bool(node.rejected_by))
    return commit(context, varied(ranked, context.settings, context.settings.results))


def commit(context: Context, results: list[Node]) -> list[Node]:
    """Mark the ways to the results as committed, and all other nodes as pruned."""
    for node in context.nodes[1:]:
        node.state = "pruned"
    for result in results:
        for node in result.lineage():
            node.state = "committed"
    return results
