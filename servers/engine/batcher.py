"""Continuous batching: which sequences run, and which of their tokens each step computes."""

from collections import OrderedDict
from dataclasses import dataclass

from loomwork.servers.engine.sequence import Sequence
from loomwork.servers.engine.trie import TokenTrie, TrieNode


@dataclass
class Batch:
    # The tokens to compute, as offsets into their nodes.
    spans: dict[TrieNode, range]
    # The sequences that get a token, each from the logits at the end of a node.
    tips: dict[Sequence, TrieNode]


class Batcher:
    """A sequence is admitted with slots reserved for its whole output, so it is never preempted."""

    def __init__(self, num_slots: int, max_sequences: int, max_step_tokens: int) -> None:
        self.trie = TokenTrie(num_slots)
        self.waiting: OrderedDict[Sequence, None] = OrderedDict()
        self.running: dict[Sequence, TrieNode] = {}
        self.num_prompt_tokens = 0
        self.num_shared_prompt_tokens = 0
        self._max_sequences = max_sequences
        self._max_step_tokens = max_step_tokens
        self._num_reserved_slots = 0

    def add(self, sequence: Sequence) -> None:
        assert len(sequence.prompt) + sequence.max_tokens - 1 <= self.trie.num_slots
        self.waiting[sequence] = None

    def remove(self, sequence: Sequence) -> None:
        """Forget a sequence, finished or not. What it computed stays cached."""
        self.waiting.pop(sequence, None)
        if tip := self.running.pop(sequence, None):
            self._num_reserved_slots -= _num_slots_to_come(sequence, tip)
            self.trie.release(tip)

    def plan(self) -> Batch:
        """Every decoding sequence gets its token; prompts fill the step in order of arrival."""
        self._admit()
        batch = Batch({}, {})
        room = self._max_step_tokens
        for sequence in sorted(self.running, key=lambda sequence: not sequence.picks):
            tip = self.running[sequence]
            for node, span in _work_for(tip):
                if node not in batch.spans and room:
                    batch.spans[node] = span[:room]
                    room -= len(batch.spans[node])
            if tip in batch.spans and batch.spans[tip].stop == len(tip.tokens):
                batch.tips[sequence] = tip
        return batch

    def complete(self, batch: Batch) -> None:
        """Record a computed batch, whose sequences have each had a token appended."""
        for node, span in batch.spans.items():
            node.num_computed = span.stop
        for sequence, tip in batch.tips.items():
            if sequence.finish_reason:
                self.remove(sequence)
            else:
                self._num_reserved_slots -= 1
                self.running[sequence] = self.trie.extend(tip, [sequence.picks[-1].token_id])

    def _admit(self) -> None:
        while self.waiting and len(self.running) < self._max_sequences:
            sequence = next(iter(self.waiting))
            tip = self.trie.hold(sequence.prompt)
            num_shared = tip.end
            num_spare = self.trie.num_available_slots - self._num_reserved_slots
            if _num_slots_to_come(sequence, tip) > num_spare:
                self.trie.release(tip)
                return
            if num_shared < len(sequence.prompt):
                tip = self.trie.extend(tip, sequence.prompt[num_shared:])
            del self.waiting[sequence]
            self.running[sequence] = tip
            self._num_reserved_slots += _num_slots_to_come(sequence, tip)
            self.num_prompt_tokens += len(sequence.prompt)
            self.num_shared_prompt_tokens += num_shared


def _num_slots_to_come(sequence: Sequence, tip: TrieNode) -> int:
    # The last token is sampled and never computed.
    return len(sequence.prompt) + sequence.max_tokens - 1 - tip.end


def _work_for(tip: TrieNode) -> list[tuple[TrieNode, range]]:
    """What must be computed to get the logits at a tip, from the root down."""
    work = []
    for node in tip.lineage():
        if node.num_computed == len(node.tokens):
            break
        work.append((node, range(node.num_computed, len(node.tokens))))
    # Logits are not cached, so a prompt that is wholly cached computes its last token again.
    return work[::-1] or [(tip, range(len(tip.tokens) - 1, len(tip.tokens)))]
