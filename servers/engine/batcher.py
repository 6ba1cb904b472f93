"""Continuous batching: which sequences run, and which of their tokens each step computes."""

from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass

from loomwork.servers.engine.sequence import Sequence
from loomwork.servers.engine.trie import TokenTrie, TrieNode

# Each takes a whole row of logits, which in a large vocabulary is more than its activations.
MAX_SCORED_TOKENS = 256
# A request may allow far more tokens than it will write.
MAX_RESERVED_TOKENS = 256


@dataclass
class Batch:
    # The tokens to compute, as offsets into their nodes.
    spans: dict[TrieNode, range]
    # The sequences that get a token, each from the logits at the end of a node.
    tips: dict[Sequence, TrieNode]
    # The sequences whose prompts are being scored, which need the logits all along a span.
    scored: dict[Sequence, TrieNode]
    # Every running read, with its tip. One that is in `tips` too ends with this step.
    reads: dict[Sequence, TrieNode]

    def places_read(self, spans: dict[TrieNode, range]) -> Iterator[tuple[Sequence, TrieNode, int]]:
        """The tokens in `spans` whose logits a read keeps, each as an offset into its node."""
        for read, tip in self.reads.items():
            for node, start in _nodes_read(read, tip):
                if span := spans.get(node):
                    yield from ((read, node, i) for i in range(max(start, span.start), span.stop))


class Batcher:
    """A sequence is admitted with slots reserved for its next tokens, which so lie together.

    If it uses them up and no more are spare, it waits again, at the front. So each admission
    brings it nearer to its end.

    Between two reads, a reader's tokens are pinned, as a running sequence's are held. Pins give way
    only when nothing else could run.
    """

    def __init__(self, num_slots: int, max_sequences: int, window: int | None = None) -> None:
        """`window` is how far back any layer looks, if there is a limit."""
        self.trie = TokenTrie(num_slots)
        self.waiting: OrderedDict[Sequence, None] = OrderedDict()
        self.running: dict[Sequence, TrieNode] = {}
        self.num_prompt_tokens = 0
        self.num_shared_prompt_tokens = 0
        self._max_sequences = max_sequences
        self._reserves: dict[Sequence, list[int]] = {}
        self._pins: dict[object, TrieNode] = {}
        # A ring holds the window, and as much again for the tokens being computed.
        self._window = window if window and 2 * window <= num_slots else None

    @property
    def max_sequence_tokens(self) -> int | None:
        return None if self._window else self.trie.num_slots

    def add(self, sequence: Sequence) -> None:
        assert self._window or _final_length(sequence) <= self.trie.num_slots
        self.waiting[sequence] = None

    def remove(self, sequence: Sequence) -> None:
        """Forget a sequence, finished or not. What it computed stays cached."""
        self.waiting.pop(sequence, None)
        if tip := self.running.pop(sequence, None):
            self.trie.free(self._reserves.pop(sequence))
            if sequence.reader and sequence.is_over:
                self.unpin(sequence.reader)  # one model may play two parts in a pair
                self._pins[sequence.reader] = tip
            else:
                self.trie.release(tip)

    def unpin(self, reader: object) -> None:
        if tip := self._pins.pop(reader, None):
            self.trie.release(tip)

    def retract(self, reader: object, tokens: list[int], length: int) -> None:
        """The reader will not come back to what follows the first `length` of `tokens`."""
        self.unpin(reader)
        self.trie.cut(tokens, length)
        self._pins[reader] = self.trie.hold(tokens[:length])

    def plan(self, room: int) -> Batch:
        """Every decoding sequence gets its token; prompts fill the room in order of arrival."""
        self._admit()
        batch = Batch({}, {}, {}, {s: tip for s, tip in self.running.items() if s.num_read})
        room_to_score = MAX_SCORED_TOKENS
        for sequence in sorted(self.running, key=lambda sequence: not sequence.picks):
            tip = self.running[sequence]
            is_scored = sequence.scores_prompt and not sequence.picks
            for node, span in _work_for(tip):
                if node.ring and self._window:
                    span = span[: self._window]
                if node not in batch.spans and (span := span[:room]):
                    if is_scored:
                        if not (span := span[:room_to_score]):
                            break
                        room_to_score -= len(span)
                        batch.scored[sequence] = node
                    batch.spans[node] = span
                    room -= len(span)
            if tip in batch.spans and batch.spans[tip].stop == len(tip.tokens):
                batch.tips[sequence] = tip
        return batch

    def complete(self, batch: Batch) -> None:
        """Record a computed batch, whose sequences have each had a token appended."""
        for node, span in batch.spans.items():
            node.num_computed = span.stop
        for sequence, tip in batch.tips.items():
            if sequence.is_over:
                self.remove(sequence)
                continue
            if not (reserve := self._reserves[sequence]) and not tip.ring:
                count = min(_num_to_reserve(sequence, tip.end), self.trie.num_available_slots)
                reserve += self.trie.allocate(count)
            if reserve or tip.ring:
                token_id = sequence.picks[-1].token_id
                self.running[sequence] = self.trie.extend(tip, [token_id], reserve)
            else:
                self.remove(sequence)
                self.waiting[sequence] = None
                self.waiting.move_to_end(sequence, last=False)

    def _admit(self) -> None:
        while self.waiting and len(self.running) < self._max_sequences:
            sequence = next(iter(self.waiting))
            tokens = sequence.tokens
            num_private = self._num_private_slots(sequence)
            tip = self.trie.root if num_private else self.trie.hold(tokens)
            num_shared = tip.end
            num_needed = len(tokens) - num_shared + _num_to_reserve(sequence, len(tokens))
            if (num_private or num_needed) > self.trie.num_available_slots:
                self.trie.release(tip)
                if self.running or not self._pins:
                    return
                self.unpin(next(reversed(self._pins)))
                continue
            num_known = num_shared if sequence.reader in self._pins else 0  # and counted before
            self.unpin(sequence.reader)  # so that its node can grow in place
            if num_private:
                tip = self.trie.hold_privately(num_private)
            reserve = self._reserves[sequence] = self.trie.allocate(0 if tip.ring else num_needed)
            if num_shared < len(tokens):
                tip = self.trie.extend(tip, tokens[num_shared:], reserve)
            if sequence.num_read:
                for node, start in _nodes_read(sequence, tip):
                    node.num_computed = min(node.num_computed, start)
            del self.waiting[sequence]
            self.running[sequence] = tip
            self.num_prompt_tokens += len(tokens) - num_known
            self.num_shared_prompt_tokens += num_shared - num_known

    def _num_private_slots(self, sequence: Sequence) -> int:
        """0 for a sequence that shares the trie, as any should whose prompt is worth sharing."""
        length = _final_length(sequence)
        ring = min(length, 2 * self._window) if self._window else length
        outgrows_ring = sequence.max_tokens > ring or length > self.trie.num_slots
        return ring if outgrows_ring or sequence.scores_prompt else 0


def _final_length(sequence: Sequence) -> int:
    return len(sequence.prompt) + sequence.max_tokens - 1  # the last token is never computed


def _num_to_reserve(sequence: Sequence, length: int) -> int:
    return min(_final_length(sequence) - length, MAX_RESERVED_TOKENS)


def _nodes_read(read: Sequence, tip: TrieNode) -> Iterator[tuple[TrieNode, int]]:
    """Each with the offset from which its logits are wanted."""
    first = len(read.prompt) - read.num_read
    for node in tip.lineage():
        if node.end <= first:
            break
        yield node, max(0, first - node.position)


def _work_for(tip: TrieNode) -> list[tuple[TrieNode, range]]:
    """What must be computed to get the logits at a tip, from the root down."""
    work = []
    for node in tip.lineage():
        if node.num_computed == len(node.tokens):
            break
        work.append((node, range(node.num_computed, len(node.tokens))))
    # Logits are not cached, so a prompt that is wholly cached computes its last token again.
    return work[::-1] or [(tip, range(len(tip.tokens) - 1, len(tip.tokens)))]
