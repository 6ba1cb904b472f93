"""Attention over the token trie's cache, for one step of every layer."""

import numpy as np
import torch
from torch import Tensor

from loomwork.servers.engine.buckets import Bucket, Indexes, Scoring, Scratch, Shape, to_tensor
from loomwork.servers.engine.cache import rows_of, write
from loomwork.servers.engine.lanes import Relay
from loomwork.servers.engine.partition import Layout, bucket


class TreeAttention:
    def __init__(
        self, layout: Layout, caches: list[Tensor], max_bucket_cost: int, relay: Relay
    ) -> None:
        self._layout = layout
        self._caches = caches
        self._max_bucket_cost = max_bucket_cost
        self._relay = relay
        self._plans: dict[Shape, _Plan] = {}

    def __call__(self, layer: int, queries: Tensor, keys_values: Tensor, how: Scoring) -> Tensor:
        """From [tokens, heads, size] to [tokens, heads * size], which the next call overwrites."""
        cache = self._caches[layer]
        num_heads, size = keys_values.shape[1] // 2, cache.shape[1]
        group = queries.shape[1] // num_heads
        shape = Shape(cache.device, cache.dtype, num_heads, group, size, how.window)
        if not (plan := self._plans.get(shape)):
            plan = self._plans[shape] = _Plan(self._layout, self._max_bucket_cost, shape)
        write(cache, plan.new_rows, keys_values)
        self._relay.pass_on(layer)
        query_rows = queries.reshape(-1, group * size)
        for each in plan.buckets:
            each.attend(query_rows, cache, how)
        return plan.merge()


class _Plan:
    """A step's buckets for the layers of one shape, and how their results are merged."""

    def __init__(self, layout: Layout, max_bucket_cost: int, shape: Shape) -> None:
        device, _, num_heads, group, size, window = shape
        positions = np.array(layout.positions, dtype=np.int32)
        padded = [Indexes.of(p) for p in bucket(layout.parts_within(window), max_bucket_cost)]
        num_rows = sum(each.queries.size for each in padded) * num_heads
        scratch = Scratch(padded, shape)
        # One more row, of no weight, stands for a level at which a query has no part.
        self._outputs = scratch.weights.new_empty(num_rows + 1, group * size)
        self._masses = scratch.scores.new_empty(2, num_rows + 1, group)  # shifts, and sums
        self._outputs[0], self._masses[0, 0], self._masses[1, 0] = 0, torch.inf, 0
        new_rows = rows_of(np.array(layout.slots)[:, None], np.arange(2 * num_heads), num_heads)
        self.new_rows = to_tensor(new_rows, device)
        self.buckets = []
        num_levels = 1 + max(each.levels.max() for each in padded)
        sources = np.zeros((num_levels, len(positions), num_heads), dtype=np.int64)
        end = 1
        for each in padded:
            start, end = end, end + each.queries.size * num_heads
            rows = np.arange(start, end).reshape(len(each.queries), num_heads, -1)
            sources[each.levels, each.queries] = rows.transpose(0, 2, 1)
            results = self._outputs[start:end], self._masses[:, start:end]
            self.buckets.append(Bucket(each, positions, shape, scratch, *results))
        # Each query's parts come first, so that the deepest levels of the trie cost no merge.
        ordered = -np.sort(-sources.reshape(num_levels, -1), axis=0)
        ordered = ordered[ordered.any(axis=1)]
        self._sources = to_tensor(ordered.ravel(), device)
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
