"""Attention over the token trie's cache, for one step of every layer.

A "row" is one token's data for one key-value head; the query heads that share that head are
folded into the matrix product.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from loomwork.servers.engine.exponentials import LOG2_E, exponentiate_
from loomwork.servers.engine.lanes import Relay
from loomwork.servers.engine.partition import Layout, Part, bucket

_NEVER = 2**30  # the position of a padding key
# Finite, so that a query which can see none of a part's keys gets weight 0 there instead of NaN.
_MASKED = -1e30
_KEY_ALIGNMENT = 16  # whole vectors for the reductions, and fewer shapes for the matmul library


@dataclass(frozen=True)
class Scoring:
    """How a layer turns a query and a key into a score."""

    scaling: float
    window: int | None = None
    softcap: float | None = None
    in_float32: bool = False


class TreeAttention:
    """Each layer's cache is [slots, key heads and then value heads, head size]."""

    def __init__(
        self, layout: Layout, caches: list[Tensor], max_bucket_cost: int, relay: Relay
    ) -> None:
        self._relay = relay
        self._layout = layout
        self._caches = caches
        self._max_bucket_cost = max_bucket_cost
        self._plans: dict[object, _Plan] = {}

    def __call__(self, layer: int, queries: Tensor, keys_values: Tensor, how: Scoring) -> Tensor:
        """Takes [tokens, heads, head size], and returns [tokens, heads * head size]."""
        cache = self._caches[layer]
        num_heads, size = cache.shape[1] // 2, cache.shape[2]
        group = queries.shape[1] // num_heads
        key = cache.device, num_heads, group, how.window
        if not (plan := self._plans.get(key)):
            plan = self._plans[key] = _Plan(self._layout, self._max_bucket_cost, *key)
        _widened(cache).index_copy_(0, plan.slots, _widened(keys_values))
        self._relay.pass_on(layer)
        keys = cache.view(-1, size)
        values = keys[num_heads:]
        rows = queries.reshape(-1, group * size)

        outputs, log_masses = cache.new_empty(plan.num_rows, group * size), []
        for each in plan.buckets:
            batch, num_keys = each.batch_size, each.num_keys
            own_queries = rows.index_select(0, each.query_rows).view(batch, -1, size)
            own_keys = keys.index_select(0, each.key_rows).view(batch, num_keys, size)
            if how.in_float32:
                own_queries, own_keys = own_queries.float(), own_keys.float()
            scores = torch.bmm(own_queries, own_keys.mT).float()
            if how.softcap:
                scores.mul_(how.scaling / how.softcap).tanh_()
            by_part = scores.view(len(each.mask), num_heads, -1)
            torch.add(each.mask, by_part, alpha=(how.softcap or how.scaling) * LOG2_E, out=by_part)
            sums, log_mass = exponentiate_(scores)
            torch.bmm(
                scores.mul_(sums.reciprocal_()).to(cache.dtype),
                values.index_select(0, each.key_rows).view(batch, num_keys, size),
                out=outputs[each.output_rows].view(batch, -1, size),
            )
            log_masses.append(log_mass.view(-1, group))
        return plan.merge(outputs, log_masses).view(len(queries), -1)


@dataclass
class _Bucket:
    batch_size: int  # parts times heads
    num_keys: int
    query_rows: Tensor
    key_rows: Tensor
    output_rows: slice
    mask: Tensor  # [parts, 1, queries * group * keys]


class _Plan:
    """Index tensors and masks, built once for all layers of one device, shape and window."""

    def __init__(
        self,
        layout: Layout,
        max_bucket_cost: int,
        device: torch.device,
        num_heads: int,
        group: int,
        window: int | None,
    ) -> None:
        def tensor(array: NDArray[Any]) -> Tensor:
            return torch.from_numpy(array).to(device)

        heads = np.arange(num_heads)[:, None]
        positions = np.array(layout.positions, dtype=np.int32)
        parts = layout.parts_within(window)
        self.slots = tensor(np.array(layout.slots))
        self.buckets: list[_Bucket] = []
        self.num_rows = 0
        # Where each query's output for each level lies among the buckets' rows; -1 for none.
        sources = np.full((1 + max(part.level for part in parts), len(positions), num_heads), -1)
        for members in bucket(parts, max_bucket_cost):
            queries, slots, key_positions = _pad(members)
            query_rows = queries[:, None] * num_heads + heads
            rows = self.num_rows + np.arange(query_rows.size).reshape(query_rows.shape)
            levels = np.array([part.level for part in members])[:, None]
            sources[levels, queries] = rows.transpose(0, 2, 1)  # padding repeats a query exactly
            distance = tensor(positions[queries])[:, :, None] - tensor(key_positions)[:, None]
            mask = ((distance < 0) | (distance >= (window or _NEVER))) * _MASKED
            self.buckets.append(
                _Bucket(
                    len(members) * num_heads,
                    slots.shape[1],
                    tensor(query_rows.ravel()),
                    tensor((slots[:, None] * (2 * num_heads) + heads).ravel()),
                    slice(self.num_rows, self.num_rows + rows.size),
                    mask[:, :, None].expand(-1, -1, group, -1).reshape(len(members), 1, -1),
                )
            )
            self.num_rows += rows.size
        # Each query's parts come first, so that the deepest levels of the trie cost no merge.
        sources = -np.sort(-sources.reshape(len(sources), -1), axis=0)
        sources = sources[(sources >= 0).any(axis=1)]
        self._num_levels = len(sources)
        self._sources = tensor(sources.clip(min=0).ravel())
        self._absence = tensor(np.where(sources < 0, -np.inf, 0).astype(np.float32))[:, :, None]

    def merge(self, outputs: Tensor, log_masses: list[Tensor]) -> Tensor:
        """Each query's mean of its parts' outputs, weighted by their masses."""
        outputs = outputs.index_select(0, self._sources)
        if self._num_levels == 1:
            return outputs
        masses = torch.cat(log_masses).index_select(0, self._sources)
        masses = masses.view(self._num_levels, -1, masses.shape[1]).add_(self._absence)
        masses = masses.sub_(masses.amax(0)).exp2_()
        shares = masses.div_(masses.sum(0)).to(outputs.dtype)[..., None]
        levels = outputs.view(*masses.shape, -1)
        merged = levels[0].mul_(shares[0])
        for level in range(1, self._num_levels):
            merged.addcmul_(levels[level], shares[level])
        return merged


def _widened(heads: Tensor) -> Tensor:
    """The same bytes in fewer elements, since an indexed copy moves one element at a time."""
    return heads if heads.shape[-1] % 8 else heads.view(torch.complex128)


def _pad(parts: list[Part]) -> tuple[NDArray[np.int64], NDArray[np.int64], NDArray[np.int32]]:
    """Query indexes, key slots and key positions, a line for each part.

    Padding repeats a real query or slot, since the rest of the cache is uninitialised memory.
    """
    num_queries = np.array([len(part.queries) for part in parts])[:, None]
    num_keys = np.array([len(part.slots) for part in parts])[:, None]
    first_queries = np.array([part.queries.start for part in parts])[:, None]
    first_positions = np.array([part.first_position for part in parts])[:, None]
    queries = first_queries + np.minimum(np.arange(num_queries.max()), num_queries - 1)
    offsets = np.arange(-(-num_keys.max() // _KEY_ALIGNMENT) * _KEY_ALIGNMENT)
    slots = np.array([p.slots + p.slots[:1] * (len(offsets) - len(p.slots)) for p in parts])
    key_positions = np.where(offsets < num_keys, first_positions + offsets, _NEVER)
    return queries, slots, key_positions.astype(np.int32)
