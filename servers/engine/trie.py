"""The KV cache's bookkeeping: a compressed trie of tokens, each with one slot of the cache.

Ownership: a slot is on the free list, in one sequence's reserve, or in one node. A sequence holds
every node from the root to its tip; a node that nobody holds stays cached until evicted.

Tokens enter the trie before they are computed, so requests that arrive together share the work
on a common prefix as well as its memory. A node is computed only after the whole of its parent.
To get logits, which are not cached, tokens may be computed again: that writes what was there.

A private node is one whole sequence that no other can find. Its tokens take the slots of its ring
in turn, so with a sliding window the ring can be shorter than the sequence.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass, field


@dataclass(eq=False, slots=True)
class TrieNode:
    parent: TrieNode | None
    position: int  # of its first token
    tokens: list[int]
    slots: list[int]
    num_computed: int = 0
    num_holders: int = 0
    children: dict[int, TrieNode] = field(default_factory=dict)
    ring: list[int] = field(default_factory=list)  # the slots that a private node owns

    @property
    def end(self) -> int:
        return self.position + len(self.tokens)

    def lineage(self) -> Iterator[TrieNode]:
        """This node and its ancestors, without the root."""
        node = self
        while node.parent is not None:
            yield node
            node = node.parent


class TokenTrie:
    def __init__(self, num_slots: int) -> None:
        self.num_slots = num_slots
        self.root = TrieNode(None, 0, [], [])
        self._free = list(reversed(range(num_slots)))
        self._num_idle_slots = 0
        # Nodes without holders, least recently used first. A node follows its descendants,
        # because release goes from tip to root, so the first is always a leaf.
        self._idle: OrderedDict[TrieNode, None] = OrderedDict()

    @property
    def num_available_slots(self) -> int:
        return len(self._free) + self._num_idle_slots

    def hold(self, tokens: list[int]) -> TrieNode:
        """Hold the longest prefix of `tokens` that is in the trie, and return its tip."""
        tip = self.root
        while tip.end < len(tokens) and (child := tip.children.get(tokens[tip.end])):
            tip = self._enter(child, _num_common(child.tokens, tokens[tip.end : child.end]))
        return tip

    def hold_privately(self, num_slots: int) -> TrieNode:
        """An empty private node."""
        return TrieNode(self.root, 0, [], [], num_holders=1, ring=self.allocate(num_slots))

    def extend(self, tip: TrieNode, tokens: list[int], reserve: list[int]) -> TrieNode:
        """Move a holder on by one token, or by several of which the first is new to `tip`.

        New tokens take their slots from the front of `reserve`.
        """
        if child := tip.children.get(tokens[0]):
            assert len(tokens) == 1
            return self._enter(child, 1)
        if tip.ring:
            slots = [tip.ring[(tip.end + i) % len(tip.ring)] for i in range(len(tokens))]
        else:
            slots = reserve[: len(tokens)]
            del reserve[: len(tokens)]
        if tip.num_holders == 1 and not tip.children:
            tip.tokens += tokens
            tip.slots += slots
            return tip
        child = TrieNode(tip, tip.end, list(tokens), slots, num_holders=1)
        tip.children[tokens[0]] = child
        return child

    def free(self, slots: list[int]) -> None:
        self._free += reversed(slots)

    def release(self, tip: TrieNode) -> None:
        if tip.ring:
            self.free(tip.ring)
            return
        for node in tip.lineage():
            node.num_holders -= 1
            if not node.num_holders:
                self._idle[node] = None
                self._num_idle_slots += len(node.slots)

    def cut(self, tokens: list[int], length: int) -> None:
        """Free what follows the first `length` of `tokens`, if no other path or holder has it.

        A rejected draft would otherwise split its node, and paths would grow ever deeper.
        """
        tip = self.hold(tokens)
        if tip.num_holders == 1 and not tip.children and (count := length - tip.position) > 0:
            self.free(tip.slots[count:])
            del tip.tokens[count:], tip.slots[count:]
            tip.num_computed = min(tip.num_computed, count)
        self.release(tip)

    def _enter(self, node: TrieNode, num_tokens: int) -> TrieNode:
        """Hold the first `num_tokens` of a node whose parent is held already."""
        if not node.num_holders:
            self._num_idle_slots -= num_tokens
        if num_tokens < len(node.tokens):
            node = _split(node, num_tokens)
        else:
            self._idle.pop(node, None)
        node.num_holders += 1
        return node

    def allocate(self, count: int) -> list[int]:
        while len(self._free) < count:
            node, _ = self._idle.popitem(last=False)
            assert node.parent is not None
            assert not node.children
            del node.parent.children[node.tokens[0]]
            self._num_idle_slots -= len(node.slots)
            self.free(node.slots)
        slots = self._free[: -count - 1 : -1]
        del self._free[len(self._free) - count :]
        return slots


def _split(node: TrieNode, count: int) -> TrieNode:
    """Move the first `count` tokens into a new parent. `node` keeps its end, so tips stay valid."""
    assert node.parent is not None
    head = TrieNode(
        node.parent,
        node.position,
        node.tokens[:count],
        node.slots[:count],
        min(count, node.num_computed),
        node.num_holders,
        {node.tokens[count]: node},
    )
    node.parent.children[node.tokens[0]] = head
    node.parent = head
    node.position += count
    node.num_computed -= head.num_computed
    del node.tokens[:count], node.slots[:count]
    return head


def _num_common(a: list[int], b: list[int]) -> int:
    if a == b:
        return len(a)
    return next((i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), len(b))
