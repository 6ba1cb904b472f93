"""Attention within a step's parts: those of like shape are padded, and run as one product.

The query heads that share a key-value head are folded into the product. Whatever can be is made
once for all layers, down to buffers and views, since on a small model a call into torch costs
about as much as its arithmetic.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from loomwork.servers.engine.cache import rows_of
from loomwork.servers.engine.exponentials import exponentiate_
from loomwork.servers.engine.partition import Part

_NEVER = 2**30  # the position of a padding key
# Finite, so that a query which can see none of a part's keys gets weight 0 there instead of NaN.
# A power of two, so that scaling it rounds nothing.
_MASKED = -(2.0**100)
_MIN_CLEAR_KEYS = 128  # with fewer, a mask over whole rows is as fast
_KEY_ALIGNMENT = 16  # whole vectors for the reductions, and fewer shapes for the matmul library


class Scoring(NamedTuple):
    """How a layer turns a query and a key into a score."""

    scaling: float
    window: int | None = None
    softcap: float | None = None
    in_float32: bool = False


class Shape(NamedTuple):
    device: torch.device
    dtype: torch.dtype
    num_heads: int  # of keys
    group: int  # query heads for each of those
    size: int
    window: int | None


@dataclass
class Indexes:
    """Parts of like shape, padded to one, with a line for each.

    Padding repeats a real query or slot, since the rest of the cache is uninitialised memory.
    """

    queries: NDArray[np.int64]
    slots: NDArray[np.int64]
    key_positions: NDArray[np.int32]
    levels: NDArray[np.int64]

    @classmethod
    def of(cls, parts: list[Part]) -> "Indexes":
        table = np.array(
            [(len(p.queries), len(p.slots), p.queries.start, p.first_position) for p in parts]
        )
        num_queries, num_keys, first_queries, first_positions = table.T[:, :, None]
        offsets = np.arange(-(-num_keys.max() // _KEY_ALIGNMENT) * _KEY_ALIGNMENT)
        return cls(
            first_queries + np.minimum(np.arange(num_queries.max()), num_queries - 1),
            np.array([p.slots + p.slots[:1] * (len(offsets) - len(p.slots)) for p in parts]),
            np.where(offsets < num_keys, first_positions + offsets, _NEVER).astype(np.int32),
            np.array([[part.level] for part in parts]),
        )


class Scratch:
    """Memory that the buckets use in turn, so that it stays in a CPU's cache."""

    def __init__(self, padded: list[Indexes], shape: Shape) -> None:
        device, dtype, num_heads, group, size, _ = shape

        def empty(count: int, dtype: torch.dtype) -> Tensor:
            return torch.empty(count * num_heads, dtype=dtype, device=device)

        self.queries = empty(max(each.queries.size for each in padded) * group * size, dtype)
        self.keys_values = empty(max(each.slots.size for each in padded) * 2 * size, dtype)
        num_scores = max(each.queries.size * each.slots.shape[1] for each in padded) * group
        self.scores = empty(num_scores, torch.float32)
        # A sum over thousands of values, before it is divided, could overflow float16.
        self.weights = empty(num_scores, dtype) if dtype == torch.bfloat16 else self.scores


class Bucket:
    """One batched product, over each of its parts and heads."""

    def __init__(
        self,
        indexes: Indexes,
        positions: NDArray[np.int32],
        shape: Shape,
        scratch: Scratch,
        outputs: Tensor,
        masses: Tensor,
    ) -> None:
        device, _, num_heads, group, size, _ = shape
        num_parts, num_keys = indexes.slots.shape
        batch, height = num_parts * num_heads, indexes.queries.shape[1] * group
        heads = np.arange(num_heads)[:, None]
        keys_then_values = np.stack([heads, heads + num_heads])[:, None]
        cache_rows = rows_of(indexes.slots[:, None], keys_then_values, num_heads)
        self._query_rows = to_tensor((indexes.queries[:, None] * num_heads + heads).ravel(), device)
        self._cache_rows = to_tensor(cache_rows.ravel(), device)

        self._flat_queries = _carve(scratch.queries, len(self._query_rows), group * size)
        self._flat_keys_values = _carve(scratch.keys_values, len(self._cache_rows), size)
        self._queries = self._flat_queries.view(batch, height, size)
        keys, self._values = self._flat_keys_values.view(2, batch, num_keys, size)
        self._keys = keys.mT
        self._scores = _carve(scratch.scores, batch, height, num_keys)
        self._mask = _mask(positions[indexes.queries], indexes.key_positions, shape)
        by_part = self._scores.view(num_parts, num_heads, height, num_keys)
        self._maskable = by_part[..., num_keys - self._mask.shape[-1] :]
        is_narrow = scratch.weights is not scratch.scores
        self._narrow = _carve(scratch.weights, batch, height, num_keys) if is_narrow else None
        self._outputs = outputs.view(batch, height, size)
        self._shifts, self._sums = masses.view(2, batch, height, 1)

    def attend(self, query_rows: Tensor, cache_rows: Tensor, how: Scoring) -> None:
        torch.index_select(query_rows, 0, self._query_rows, out=self._flat_queries)
        torch.index_select(cache_rows, 0, self._cache_rows, out=self._flat_keys_values)
        scores, narrow = self._scores, self._narrow
        if narrow is None or how.in_float32:
            torch.bmm(self._queries.float(), self._keys.float(), out=scores)
        else:
            scores.copy_(torch.bmm(self._queries, self._keys, out=narrow))
        if how.softcap:
            scores.mul_(how.scaling / how.softcap).tanh_()
        self._maskable.add_(self._mask)
        exponentiate_(scores, how.softcap or how.scaling, self._shifts, self._sums)
        if narrow is None:
            torch.bmm(scores, self._values.float(), out=self._outputs)
        else:
            torch.bmm(narrow.copy_(scores), self._values, out=self._outputs)


def _mask(queries: NDArray[np.int32], keys: NDArray[np.int32], shape: Shape) -> Tensor:
    """From positions. It leaves out the first keys, as far as every query sees them."""
    window = shape.window or _NEVER
    is_clear = (keys <= queries.min(1)[:, None]) & (keys > queries.max(1)[:, None] - window)
    start = int(np.append(is_clear.all(0), False).argmin()) // _KEY_ALIGNMENT * _KEY_ALIGNMENT
    if start < _MIN_CLEAR_KEYS:
        start = 0
    rows = to_tensor(queries.repeat(shape.group, axis=1), shape.device)
    distance = rows[:, None, :, None] - to_tensor(keys[:, start:], shape.device)[:, None, None]
    is_masked = (distance < 0) | (distance >= window) if shape.window else distance < 0
    return is_masked * _MASKED


def to_tensor(array: NDArray[Any], device: torch.device) -> Tensor:
    return torch.from_numpy(array).to(device)


def _carve(memory: Tensor, *shape: int) -> Tensor:
    return memory[: math.prod(shape)].view(shape)
