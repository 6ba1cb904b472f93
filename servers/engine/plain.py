"""The back end for every model that the trie cannot serve: batches through its own forward pass.

Sequences that start together form a cohort, with one transformers cache. Cohorts take turns.
"""

import itertools
from collections import OrderedDict, deque

import torch

from loomwork.servers.engine.backend import CacheBudget, Decide, Load, count_slots
from loomwork.servers.engine.cohort import Cohort
from loomwork.servers.engine.hardware import Hardware, is_out_of_memory
from loomwork.servers.engine.loading import LoadedModel
from loomwork.servers.engine.sequence import Sequence

_MAX_PADDING = 0.25  # as a share of the length of a cohort's first prompt, either way
_MIN_PADDING_TOKENS = 16


class PlainBackend:
    def __init__(self, model: LoadedModel, hardware: Hardware, budget: CacheBudget) -> None:
        config = model.network.config.get_text_config()
        # As if every head had keys of its own, which is the most that any of them caches.
        slot_bytes = (
            2 * config.num_hidden_layers * config.hidden_size * model.network.dtype.itemsize
        )
        self.num_slots = count_slots({model.device: slot_bytes}, budget)
        self.max_sequence_tokens: int | None = self.num_slots
        self._model = model
        self._max_sequences = hardware.max_sequences
        self._may_pad = model.may_pad
        # Without a padding token, a transformers classifier refuses any batch.
        self._may_batch = model.task != "classifier" or config.pad_token_id is not None
        self._waiting: OrderedDict[Sequence, None] = OrderedDict()
        self._running: dict[Sequence, Cohort] = {}
        self._turns: deque[Cohort] = deque()
        self._has_just_admitted = False
        self._suspects: set[Sequence] = set()  # of a batch that failed; each is tried alone
        self._num_held_slots = 0
        self._num_prompt_tokens = self._num_shared_prompt_tokens = 0

    @property
    def load(self) -> Load:
        usage = self._num_held_slots / self.num_slots
        counts = self._num_prompt_tokens, self._num_shared_prompt_tokens
        return Load(self._running, self._waiting, usage, *counts)

    def add(self, sequence: Sequence) -> None:
        self._waiting[sequence] = None

    def remove(self, sequence: Sequence) -> None:
        self._waiting.pop(sequence, None)
        self._suspects.discard(sequence)
        if cohort := self._running.pop(sequence, None):
            del cohort.rows[sequence]
            if not cohort.rows:
                self._turns.remove(cohort)
                self._num_held_slots -= cohort.num_slots

    def oldest(self) -> Sequence:
        return next(iter(self._waiting))  # a step that fails sends its sequences to the front

    def step(self, room: int, decide: Decide) -> list[Sequence]:
        # New cohorts take every other turn at most, so that running ones never starve.
        may_admit = not (self._has_just_admitted and self._turns)
        self._has_just_admitted = may_admit and self._admit(room)
        cohort = self._turns[0]
        self._turns.rotate(-1)
        sequences = list(cohort.rows)
        try:
            outcomes = decide(cohort.compute(), cohort.rows)
        except Exception as error:  # a model's own code raises what it likes
            self._has_just_admitted = False
            if is_out_of_memory(error) or isinstance(error, torch.AcceleratorError):
                self._start_again(sequences)
                raise
            if len(sequences) > 1:
                self._start_again(sequences)
                self._suspects.update(sequences)
                return []
            outcomes = {sequences[0]: f"the model cannot compute this prompt: {error}"}
        for sequence, outcome in outcomes.items():
            sequence.take(outcome)
            if sequence.is_over:
                self.remove(sequence)
        return sequences

    def _start_again(self, sequences: list[Sequence]) -> None:
        """From their tokens, since their cohort's cache may be half written."""
        for sequence in reversed(sequences):
            self.remove(sequence)
            self.add(sequence)
            self._waiting.move_to_end(sequence, last=False)

    def _admit(self, room: int) -> bool:
        """Start a cohort, of the oldest waiting sequence and those that are like it."""
        members: list[Sequence] = []
        inputs: set[tuple[int, ...]] = set()
        width = length = num_slots = 0
        for sequence in itertools.islice(self._waiting, self._max_sequences - len(self._running)):
            if members and not self._are_alike(members[0], sequence):
                continue
            tokens = tuple(sequence.tokens)
            width = max(width, len(tokens))
            length = max(length, sequence.max_tokens - len(sequence.picks))
            needed = (len(members) + 1) * (width + length - 1)
            num_tokens = (len(inputs) + (tokens not in inputs)) * width
            if needed > self.num_slots - self._num_held_slots:
                break
            if members and max(num_tokens, len(members) + 1) > room:
                break
            members.append(sequence)
            num_slots = needed
            self._num_prompt_tokens += len(tokens)
            self._num_shared_prompt_tokens += len(tokens) * (tokens in inputs)
            inputs.add(tokens)
        if members:
            cohort = Cohort(self._model, members, num_slots)
            for sequence in members:
                del self._waiting[sequence]
                self._running[sequence] = cohort
            self._num_held_slots += num_slots
            self._turns.appendleft(cohort)
        return bool(members)

    def _are_alike(self, first: Sequence, other: Sequence) -> bool:
        slack = max(_MIN_PADDING_TOKENS, _MAX_PADDING * len(first.prompt)) if self._may_pad else 0
        return (
            self._may_batch
            and abs(len(first.prompt) - len(other.prompt)) <= slack
            and len(first.picks) == len(other.picks)
            and not (first.scores_prompt or other.scores_prompt)
            and self._suspects.isdisjoint((first, other))
        )
