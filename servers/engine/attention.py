"""Attention over the token trie's cache, for one step of every layer.

A "row" is one token's data for one key-value head; the query heads that share that head are
folded into the matrix product. Whatever can be is made once for all layers, down to buffers and
views, since on a small model a call into torch costs about as much as its arithmetic.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from loomwork.servers.engine.exponentials import exponentiate_
from loomwork.servers.engine.lanes import Relay
from loomwork.servers.engine.partition import Layout, Part, bucket

_NEVER = 2**30  # the position of a padding key
# Finite, so that a query which can see none of a part's keys gets weight 0 there instead of NaN.
# A power of two, so that scaling it rounds nothing.
_MASKED = -(2.0**100)
_PAGE_SLOTS = 32
_MIN_CLEAR_KEYS = 128  # with fewer, a mask over whole rows is as fast
_KEY_ALIGNMENT = 16  # whole vectors for the reductions, and fewer shapes for the matmul library


class Scoring(NamedTuple):
    """How a layer turns a query and a key into a score."""

    scaling: float
    window: int | None = None
    softcap: float | None = None
    in_float32: bool = False


class _Shape(NamedTuple):
    device: torch.device
    dtype: torch.dtype
    num_heads: int  # of keys
    group: int  # query heads for each of those
    size: int
    window: int | None


def new_cache(keys_values: Tensor, num_slots: int) -> Tensor:
    """For a layer with such keys and values for one token. Each slot has a row for each head."""
    num_heads, size = keys_values.shape
    return keys_values.new_empty(-(-num_slots // _PAGE_SLOTS) * _PAGE_SLOTS * num_heads, size)


def _rows_of(slots: NDArray[np.int64], heads: NDArray[np.int64], num_heads: int) -> Any:
    """Within a page, a head's rows lie together, since attention reads a head at a time."""
    return slots + (slots // _PAGE_SLOTS * (2 * num_heads - 1) + heads) * _PAGE_SLOTS


class TreeAttention:
    def __init__(
        self, layout: Layout, caches: list[Tensor], max_bucket_cost: int, relay: Relay
    ) -> None:
        self._layout = layout
        self._caches = caches
        self._max_bucket_cost = max_bucket_cost
        self._relay = relay
        self._plans: dict[_Shape, _Plan] = {}

    def __call__(self, layer: int, queries: Tensor, keys_values: Tensor, how: Scoring) -> Tensor:
        """From [tokens, heads, size] to [tokens, heads * size], which the next call overwrites."""
        cache = self._caches[layer]
        num_heads, size = keys_values.shape[1] // 2, cache.shape[1]
        group = queries.shape[1] // num_heads
        shape = _Shape(cache.device, cache.dtype, num_heads, group, size, how.window)
        if not (plan := self._plans.get(shape)):
            plan = self._plans[shape] = _Plan(self._layout, self._max_bucket_cost, shape)
        _widened(cache).index_put_(plan.new_rows, _widened(keys_values))
        self._relay.pass_on(layer)
        query_rows = queries.reshape(-1, group * size)
        for each in plan.buckets:
            each.attend(query_rows, cache, how)
        return plan.merge()


@dataclass
class _Indexes:
    """Parts of like shape, padded to one, with a line for each.

    Padding repeats a real query or slot, since the rest of the cache is uninitialised memory.
    """

    queries: NDArray[np.int64]
    slots: NDArray[np.int64]
    key_positions: NDArray[np.int32]
    levels: NDArray[np.int64]

    @classmethod
    def of(cls, parts: list[Part]) -> "_Indexes":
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


class _Plan:
    """A step's buckets for the layers of one shape, and how their results are merged."""

    def __init__(self, layout: Layout, max_bucket_cost: int, shape: _Shape) -> None:
        device, _, num_heads, group, size, window = shape
        positions = np.array(layout.positions, dtype=np.int32)
        padded = [_Indexes.of(p) for p in bucket(layout.parts_within(window), max_bucket_cost)]
        num_rows = sum(each.queries.size for each in padded) * num_heads
        scratch = _Scratch(padded, shape)
        # One more row, of no weight, stands for a level at which a query has no part.
        self._outputs = scratch.weights.new_empty(num_rows + 1, group * size)
        self._masses = scratch.scores.new_empty(2, num_rows + 1, group)  # shifts, and sums
        self._outputs[0], self._masses[0, 0], self._masses[1, 0] = 0, torch.inf, 0
        new_rows = _rows_of(np.array(layout.slots)[:, None], np.arange(2 * num_heads), num_heads)
        self.new_rows = (_tensor(new_rows, device),)
        self.buckets = []
        num_levels = 1 + max(each.levels.max() for each in padded)
        sources = np.zeros((num_levels, len(positions), num_heads), dtype=np.int64)
        end = 1
        for each in padded:
            start, end = end, end + each.queries.size * num_heads
            rows = np.arange(start, end).reshape(len(each.queries), num_heads, -1)
            sources[each.levels, each.queries] = rows.transpose(0, 2, 1)
            results = self._outputs[start:end], self._masses[:, start:end]
            self.buckets.append(_Bucket(each, positions, shape, scratch, *results))
        # Each query's parts come first, so that the deepest levels of the trie cost no merge.
        ordered = -np.sort(-sources.reshape(num_levels, -1), axis=0)
        ordered = ordered[ordered.any(axis=1)]
        self._sources = _tensor(ordered.ravel(), device)
        self._own_outputs = self._outputs.new_empty(ordered.size, group * size)
        self._own_masses = self._masses.new_empty(2, ordered.size, group)
        self._mass_pairs = list(zip(self._masses, self._own_masses, strict=True))
        self._shifts, self._sums = self._own_masses.view(2, len(ordered), -1, 1)
        self._shares = torch.empty_like(self._shifts, dtype=self._outputs.dtype)
        levels = self._own_outputs.view(len(ordered), -1, size)
        self._levels = list(zip(levels, self._shares, strict=True))
        self._merged = levels[0].view(len(positions), -1)
        self._dtype = shape.dtype

    def merge(self) -> Tensor:
        """Each query's parts are sums of values times e ** score, each with its own shift."""
        torch.index_select(self._outputs, 0, self._sources, out=self._own_outputs)
        for of_all, own in self._mass_pairs:
            torch.index_select(of_all, 0, self._sources, out=own)
        (merged, share), *others = self._levels
        if others:
            scales = torch.sub(self._shifts.amin(0), self._shifts).exp2_()
            torch.div(scales, self._sums.mul_(scales).sum(0), out=self._shares)
        else:
            torch.reciprocal(self._sums, out=self._shares)
        merged.mul_(share)
        for outputs, share in others:
            merged.addcmul_(outputs, share)
        return self._merged.to(self._dtype)


class _Scratch:
    """Memory that the buckets use in turn, so that it stays in a CPU's cache."""

    def __init__(self, padded: list[_Indexes], shape: _Shape) -> None:
        device, dtype, num_heads, group, size, _ = shape

        def empty(count: int, dtype: torch.dtype) -> Tensor:
            return torch.empty(count * num_heads, dtype=dtype, device=device)

        self.queries = empty(max(each.queries.size for each in padded) * group * size, dtype)
        self.keys_values = empty(max(each.slots.size for each in padded) * 2 * size, dtype)
        num_scores = max(each.queries.size * each.slots.shape[1] for each in padded) * group
        self.scores = empty(num_scores, torch.float32)
        # A sum over thousands of values, before it is divided, could overflow float16.
        self.weights = empty(num_scores, dtype) if dtype == torch.bfloat16 else self.scores


class _Bucket:
    """One batched product, over each of its parts and heads."""

    def __init__(
        self,
        indexes: _Indexes,
        positions: NDArray[np.int32],
        shape: _Shape,
        scratch: _Scratch,
        outputs: Tensor,
        masses: Tensor,
    ) -> None:
        device, _, num_heads, group, size, _ = shape
        num_parts, num_keys = indexes.slots.shape
        batch, height = num_parts * num_heads, indexes.queries.shape[1] * group
        heads = np.arange(num_heads)[:, None]
        key_rows = _rows_of(indexes.slots[:, None], heads, num_heads).ravel()
        value_rows = key_rows + num_heads * _PAGE_SLOTS
        self._query_rows = _tensor((indexes.queries[:, None] * num_heads + heads).ravel(), device)
        self._cache_rows = _tensor(np.concatenate([key_rows, value_rows]), device)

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


def _mask(queries: NDArray[np.int32], keys: NDArray[np.int32], shape: _Shape) -> Tensor:
    """From positions. It leaves out the first keys, as far as every query sees them."""
    window = shape.window or _NEVER
    is_clear = (keys <= queries.min(1)[:, None]) & (keys > queries.max(1)[:, None] - window)
    start = np.append(is_clear.all(0), False).argmin() // _KEY_ALIGNMENT * _KEY_ALIGNMENT
    if start < _MIN_CLEAR_KEYS:
        start = 0
    rows = _tensor(queries.repeat(shape.group, axis=1), shape.device)
    distance = rows[:, None, :, None] - _tensor(keys[:, start:], shape.device)[:, None, None]
    is_masked = (distance < 0) | (distance >= window) if shape.window else distance < 0
    return is_masked * _MASKED


def _tensor(array: NDArray[Any], device: torch.device) -> Tensor:
    return torch.from_numpy(array).to(device)


def _carve(memory: Tensor, *shape: int) -> Tensor:
    return memory[: math.prod(shape)].view(shape)


def _widened(heads: Tensor) -> Tensor:
    """The same bytes in fewer elements, since an indexed copy moves one element at a time."""
    return heads if heads.shape[-1] % 8 else heads.view(torch.complex128)
