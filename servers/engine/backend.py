"""What the engine asks of its two ways to compute: on the token trie, or in plain batches."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from loomwork.clients.errors import JobError
from loomwork.servers.engine.sequence import Outcome, Sequence

# The bytes of cache that a model may take on a device.
type CacheBudget = Callable[[torch.device], int]
# Finds each sequence's outcome in its row of the logits.
type Decide = Callable[[Tensor, dict[Sequence, int]], dict[Sequence, Outcome]]

_MIN_SLOTS = 16
_MAX_SLOTS = 2**22  # bounds the bookkeeping for models with very small keys


@dataclass(frozen=True)
class Load:
    running: Collection[Sequence]
    waiting: Collection[Sequence]
    cache_usage: float
    num_prompt_tokens: int
    num_shared_prompt_tokens: int


class Backend(Protocol):
    num_slots: int
    max_sequence_tokens: int | None  # what the cache allows

    @property
    def load(self) -> Load: ...

    def add(self, sequence: Sequence) -> None: ...

    def remove(self, sequence: Sequence) -> None: ...

    def step(self, room: int, decide: Decide) -> list[Sequence]:
        """Compute about `room` tokens, and return the sequences that took an outcome.

        Those that finish are dropped. A step that runs out of memory can be tried again.
        """

    def oldest(self) -> Sequence:
        """The sequence that a step with room for one token would work on."""


def count_slots(slot_bytes: dict[torch.device, int], budget: CacheBudget) -> int:
    """How many tokens fit, given the bytes that each takes on each device."""
    num_slots = min(budget(device) // size for device, size in slot_bytes.items())
    if num_slots < _MIN_SLOTS:
        raise JobError(f"the cache is too small: each token takes {max(slot_bytes.values())} bytes")
    return min(num_slots, _MAX_SLOTS)
