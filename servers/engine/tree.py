"""The fast back end: it owns the cache's tensors, and computes what the batcher plans."""

from collections import Counter
from functools import partial

import torch
from torch import Tensor

from loomwork.clients.errors import JobError
from loomwork.servers.engine.attention import TreeAttention
from loomwork.servers.engine.backend import CacheBudget, Decide, Load, count_slots
from loomwork.servers.engine.batcher import Batch, Batcher
from loomwork.servers.engine.buckets import Scoring
from loomwork.servers.engine.cache import new_cache
from loomwork.servers.engine.forward import Forward
from loomwork.servers.engine.fused import FusedForward
from loomwork.servers.engine.hardware import Hardware
from loomwork.servers.engine.lanes import Relay, run_in_lanes
from loomwork.servers.engine.partition import lay_out, slice_up
from loomwork.servers.engine.sampler import score_prompt
from loomwork.servers.engine.sequence import Outcome, Sequence
from loomwork.servers.engine.trie import TrieNode

# With fewer, the time goes into reading the weights, which every lane does for itself.
_MIN_LANE_TOKENS = 56


class TreeBackend:
    def __init__(
        self, forward: Forward, device: torch.device, hardware: Hardware, budget: CacheBudget
    ) -> None:
        self._forward = forward
        self.device = device
        self._max_bucket_cost = hardware.max_bucket_cost
        # A stock forward pass may keep state, as offloaded and quantised layers do.
        self._num_lanes = hardware.num_lanes if isinstance(forward, FusedForward) else 1
        entries, window = self._probe()
        slot_bytes: Counter[torch.device] = Counter()
        for entry in entries:
            slot_bytes[entry.device] += entry.nbytes
        self.num_slots = count_slots(slot_bytes, budget)
        try:
            self._caches = [new_cache(entry, self.num_slots) for entry in entries]
        except RuntimeError as error:
            gib = self.num_slots * slot_bytes.total() / 2**30
            raise JobError(f"no memory for a cache of {gib:.1f} GiB") from error
        self._batcher = Batcher(self.num_slots, hardware.max_sequences, window)
        self.max_sequence_tokens = self._batcher.max_sequence_tokens

    @property
    def load(self) -> Load:
        batcher = self._batcher
        return Load(
            batcher.running,
            batcher.waiting,
            1 - batcher.trie.num_available_slots / self.num_slots,
            batcher.num_prompt_tokens,
            batcher.num_shared_prompt_tokens,
        )

    def add(self, sequence: Sequence) -> None:
        self._batcher.add(sequence)

    def remove(self, sequence: Sequence) -> None:
        self._batcher.remove(sequence)

    def unpin(self, reader: object) -> None:
        self._batcher.unpin(reader)

    def retract(self, reader: object, tokens: list[int], length: int) -> None:
        self._batcher.retract(reader, tokens, length)

    def oldest(self) -> Sequence:
        return min(self._batcher.running, key=lambda sequence: not sequence.picks)

    def step(self, room: int, decide: Decide) -> list[Sequence]:
        batch = self._batcher.plan(room)
        num_tokens = sum(map(len, batch.spans.values()))
        is_worth_slicing = num_tokens >= self._num_lanes * _MIN_LANE_TOKENS and not batch.scored
        slices = slice_up(batch.spans, self._num_lanes if is_worth_slicing else 1)
        compute = partial(self._compute, batch, decide)
        for outcomes in run_in_lanes(compute, slices, len(self._caches)):
            for sequence, outcome in outcomes.items():
                sequence.take(outcome)
        for read in batch.reads.keys() & batch.tips.keys():
            read.finish_reason = "length"
        self._batcher.complete(batch)
        return [sequence for sequence in batch.tips if not sequence.num_read]

    def _compute(
        self, batch: Batch, decide: Decide, spans: dict[TrieNode, range], relay: Relay
    ) -> dict[Sequence, Outcome]:
        layout = lay_out(spans)
        tips = {
            sequence: tip
            for sequence, tip in batch.tips.items()
            if tip in spans and spans[tip].stop == len(tip.tokens) and not sequence.num_read
        }
        rows = {tip: row for row, tip in enumerate(dict.fromkeys(tips.values()))}
        wanted = [layout.last_index[tip] for tip in rows]
        for node in batch.scored.values():
            end = layout.last_index[node] + 1
            wanted += range(end - len(spans[node]), end)
        rows_read: dict[int, int] = {}  # by the token's index in the step
        kept = []
        for read, node, offset in batch.places_read(spans):
            index = layout.last_index[node] + 1 - spans[node].stop + offset
            row = rows_read.setdefault(index, len(wanted) + len(rows_read))
            kept.append((read, node.position + offset, row))
        wanted += rows_read
        logits = self._forward(
            self._tensor(layout.token_ids),
            self._tensor(layout.positions),
            self._tensor(wanted or [0]),
            TreeAttention(layout, self._caches, self._max_bucket_cost, relay),
        )
        for read, position, row in kept:
            read.logits[position] = logits[row]
        row = len(rows)
        for sequence, node in batch.scored.items():
            score_prompt(sequence, logits[row : row + len(spans[node])], spans[node].start)
            row += len(spans[node])
        if not rows:
            return {}
        return decide(logits[: len(rows)], {sequence: rows[tip] for sequence, tip in tips.items()})

    def _probe(self) -> tuple[list[Tensor], int | None]:
        """One token's keys and values in each layer, and the furthest that any layer looks back."""
        entries, windows = [], []

        def note(layer: int, queries: Tensor, keys_values: Tensor, how: Scoring) -> Tensor:
            entries.append(keys_values[0])
            windows.append(how.window or 0)
            return torch.zeros_like(queries).flatten(1)

        zero = self._tensor([0])
        self._forward(zero, zero, zero, note)
        return entries, max(windows) if all(windows) else None

    def _tensor(self, values: list[int]) -> Tensor:
        return torch.tensor(values, device=self.device)
