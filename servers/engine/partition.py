"""Divides a step's attention into dense parts, so that siblings meet a shared prefix together.

This is Hydragen's decomposition (Juravsky et al., 2024) over a trie of any depth. Every key in a
part lies on the path of every query in it, so the only mask is by position. Each pair of a query
and a key on its path falls in exactly one part.
"""

from collections import Counter, defaultdict
from dataclasses import dataclass, field

from loomwork.servers.engine.trie import TrieNode

# A prefix gets a part of its own if that saves loading this many keys for each query that must
# then be merged. Otherwise it is repeated in the parts below it.
_KEYS_PER_MERGE = 24
_MIN_SHARED_KEYS = 32
# Long prefills are cut into blocks, which skips most of the masked triangle.
_MAX_PART_QUERIES = 128
# Attending to this many keys costs a token about as much as the rest of its work.
_KEYS_PER_TOKEN = 1500


@dataclass(frozen=True)
class Part:
    queries: range  # indexes into the step's tokens
    slots: list[int]  # of keys at consecutive positions
    first_position: int
    level: int  # no query is in two parts of one level


@dataclass
class Layout:
    """A step's tokens as one flat row, in depth-first order, so a subtree's are adjacent."""

    token_ids: list[int] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)
    slots: list[int] = field(default_factory=list)
    last_index: dict[TrieNode, int] = field(default_factory=dict)
    parts: list[Part] = field(default_factory=list)

    def add_parts(self, queries: range, slots: list[int], end: int, level: int) -> None:
        """Cover `queries` against the keys in `slots`, whose positions run up to `end`."""
        first_position = end - len(slots)
        for offset in range(0, len(queries), _MAX_PART_QUERIES):
            block = queries[offset : offset + _MAX_PART_QUERIES]
            num_visible = max(self.positions[block.start : block.stop]) + 1 - first_position
            self.parts.append(Part(block, slots[:num_visible], first_position, level))

    def parts_within(self, window: int | None) -> list[Part]:
        """The parts, less the keys that lie before the window of all their queries."""
        if window is None:
            return self.parts
        parts = []
        for part in self.parts:
            earliest = min(self.positions[part.queries.start : part.queries.stop]) + 1 - window
            start = max(earliest, part.first_position)
            if slots := part.slots[start - part.first_position :]:
                parts.append(Part(part.queries, slots, start, part.level))
        return parts


def slice_up(spans: dict[TrieNode, range], count: int) -> list[dict[TrieNode, range]]:
    """At most `count` slices of about equal cost. No token comes before one on its path."""
    if count == 1:
        return [spans]
    costs = {  # of one token
        node: 1 + (node.position + span.start + len(span) / 2) / _KEYS_PER_TOKEN
        for node, span in spans.items()
    }
    room = share = sum(costs[node] * len(span) for node, span in spans.items()) / count
    slices: list[dict[TrieNode, range]] = [{}]
    for node in _walk(spans)[0]:
        span = spans.get(node, range(0))
        while span:
            num_fitting = max(0, round(room / costs[node])) if len(slices) < count else len(span)
            if num_fitting:
                slices[-1][node] = span[:num_fitting]
                room -= costs[node] * len(span[:num_fitting])
            if span := span[num_fitting:]:
                slices.append({})
                room += share
    return [each for each in slices if each]


def lay_out(spans: dict[TrieNode, range]) -> Layout:
    order, children = _walk(spans)
    layout = Layout()
    first_below = {}
    for node in order:
        if span := spans.get(node):
            layout.token_ids += node.tokens[span.start : span.stop]
            layout.slots += node.slots[span.start : span.stop]
            layout.positions += range(node.position + span.start, node.position + span.stop)
            layout.last_index[node] = len(layout.slots) - 1
        first_below[node] = len(layout.slots)

    spans_below: Counter[TrieNode | None] = Counter()
    queries_below: Counter[TrieNode | None] = Counter()
    for node in reversed(order):
        spans_below[node.parent] += spans_below[node] + (node in spans)
        queries_below[node.parent] += queries_below[node] + len(spans.get(node, ()))

    # For the nodes under each node: the keys above them that no shared part covers, and the level.
    inherited: dict[TrieNode | None, tuple[list[int], int]] = {order[0].parent: ([], 0)}
    for node in order:
        above, level = inherited[node.parent]
        slots, start = above + node.slots, first_below[node]
        if span := spans.get(node):
            layout.add_parts(range(start - len(span), start), slots, node.end, level)
        if (
            len(children[node]) > 1
            and len(slots) >= _MIN_SHARED_KEYS
            and (spans_below[node] - 1) * len(slots) >= _KEYS_PER_MERGE * queries_below[node]
        ):
            layout.add_parts(range(start, start + queries_below[node]), slots, node.end, level)
            slots, level = [], level + 1
        inherited[node] = slots, level
    return layout


def _walk(
    spans: dict[TrieNode, range],
) -> tuple[list[TrieNode], dict[TrieNode | None, list[TrieNode]]]:
    """The nodes on the paths to the spans, depth first, and the children of each among them."""
    children: dict[TrieNode | None, list[TrieNode]] = defaultdict(list)
    seen = set()
    for tip in spans:
        for node in tip.lineage():
            if node in seen:
                break
            seen.add(node)
            children[node.parent].append(node)
    order = []
    stack = next(below[:] for parent, below in children.items() if parent not in seen)
    while stack:
        order.append(stack.pop())
        stack += children[order[-1]]
    return order, children


def bucket(parts: list[Part], max_cost: int) -> list[list[Part]]:
    """Group parts of like shape, to be padded to one shape and run as one batched product."""
    buckets: list[list[Part]] = []
    max_queries = max_keys = real_cost = 0
    for part in sorted(parts, key=lambda part: (len(part.queries).bit_length(), len(part.slots))):
        num_queries, num_keys = len(part.queries), len(part.slots)
        max_queries, max_keys = max(max_queries, num_queries), max(max_keys, num_keys)
        real_cost += _cost(num_queries, num_keys)
        padded_cost = _cost(max_queries, max_keys) * (len(buckets[-1]) + 1 if buckets else 1)
        if buckets and padded_cost <= min(max_cost, real_cost + max_cost // 16):
            buckets[-1].append(part)
        else:
            buckets.append([part])
            max_queries, max_keys, real_cost = num_queries, num_keys, _cost(num_queries, num_keys)
    return buckets


def _cost(num_queries: int, num_keys: int) -> int:
    # Loading a key costs about as much as scoring it against four queries.
    return (num_queries + 4) * num_keys
