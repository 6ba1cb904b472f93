"""Attention over the token trie's cache, registered with transformers as an attention function.

Index tensors are built once for a step and serve every layer. A "row" is one token's data for one
key-value head; the query heads that share that head are folded into the matrix product.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from transformers import AttentionInterface

from loomwork.servers.engine.partition import Layout, Part, bucket

ATTENTION_NAME = "loomwork_tree"
_NEVER = 2**30  # the position of a padding key
# Finite, so that a query which can see none of a part's keys gets weight 0 there instead of NaN.
_MASKED = -1e30
_KEY_ALIGNMENT = 8  # fewer distinct shapes, for the matmul library's kernel cache


@dataclass
class _Bucket:
    query_rows: slice
    key_rows: Tensor
    distance: Tensor  # [parts, queries, 1, keys]: the query's position less the key's
    masks: dict[int | None, Tensor]

    def mask(self, window: int | None) -> Tensor:
        if window not in self.masks:
            is_hidden = (self.distance < 0) | (self.distance >= (window or _NEVER))
            self.masks[window] = is_hidden * _MASKED
        return self.masks[window]


class TreeAttention:
    """One step's attention. `cache` is [layers, keys and values, kv heads, slots, head size]."""

    def __init__(self, layout: Layout, cache: Tensor, max_bucket_cost: int) -> None:
        self._cache = cache
        num_heads, num_slots = cache.shape[2:4]
        heads = np.arange(num_heads)
        positions = np.array(layout.positions, dtype=np.int32)
        self._slots = self._tensor(np.array(layout.slots))
        self._num_levels = 1 + max(part.level for part in layout.parts)
        # Where each query's output for each level lies among the buckets' rows; -1 for none.
        sources = np.full((self._num_levels, len(positions), num_heads), -1)
        query_rows, self._buckets, num_rows = [], [], 0
        for parts in bucket(layout.parts, max_bucket_cost):
            queries, slots, key_positions = _pad(parts)
            rows = num_rows + np.arange(num_heads * queries.size).reshape(-1, *queries.shape)
            for i, part in enumerate(parts):
                own = rows[:, i, : len(part.queries)]
                sources[part.level, part.queries.start : part.queries.stop] = own.T
            query_rows.append((queries * num_heads + heads[:, None, None]).ravel())
            query_positions = self._tensor(positions[queries])[:, :, None, None]
            self._buckets.append(
                _Bucket(
                    slice(num_rows, num_rows + rows.size),
                    self._tensor((slots + heads[:, None, None] * num_slots).ravel()),
                    query_positions - self._tensor(key_positions)[:, None, None, :],
                    {},
                )
            )
            num_rows += rows.size
        self._query_rows = self._tensor(np.concatenate(query_rows))
        self._sources = self._tensor(sources.clip(min=0).ravel())
        self._is_absent = self._tensor((sources < 0).reshape(self._num_levels, -1, 1, 1))

    def __call__(
        self,
        layer: int,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scaling: float,
        window: int | None,
        softcap: float | None,
    ) -> Tensor:
        """Takes [heads, tokens, head size] and returns [tokens, heads, head size]."""
        keys, values = self._cache[layer]
        keys.index_copy_(1, self._slots, key.to(keys.dtype))
        values.index_copy_(1, self._slots, value.to(values.dtype))
        num_heads, num_tokens, size = key.shape
        group = len(query) // num_heads
        keys, values = keys.view(-1, size), values.view(-1, size)
        queries = query.transpose(0, 1).reshape(-1, group * size).index_select(0, self._query_rows)
        # Scores are float32, as in fused kernels: in some models they are too large for bfloat16.
        queries = queries.float().mul_(scaling)

        outputs = values.new_empty(len(queries), group, size)
        log_masses = torch.empty(len(queries), group, 1, device=queries.device)
        for each in self._buckets:
            num_parts, num_queries, _, num_keys = each.distance.shape
            batch = num_heads * num_parts
            scores = torch.bmm(
                queries[each.query_rows].view(batch, -1, size),
                keys.index_select(0, each.key_rows).float().view(batch, -1, size).mT,
            )
            if softcap:
                scores.div_(softcap).tanh_().mul_(softcap)
            by_query = scores.view(num_heads, num_parts, num_queries, group, num_keys)
            by_query += each.mask(window)
            weights = scores.softmax(-1)
            torch.bmm(
                weights.to(values.dtype),
                values.index_select(0, each.key_rows).view(batch, -1, size),
                out=outputs[each.query_rows].view(batch, -1, size),
            )
            if self._num_levels > 1:
                # The log-sum-exp of the scores, without taking every exponential again.
                log_mass = scores.amax(-1) - weights.amax(-1).log_()
                log_masses[each.query_rows] = log_mass.view(-1, group, 1)

        merged: Tensor = outputs.index_select(0, self._sources)
        if self._num_levels > 1:
            log_masses = log_masses.index_select(0, self._sources)
            log_masses = log_masses.view(self._num_levels, -1, group, 1)
            shares = log_masses.masked_fill_(self._is_absent, -torch.inf).softmax(0)
            levels = merged.view(self._num_levels, -1, group, size)
            merged = levels[0] * shares[0]
            for level in range(1, self._num_levels):
                merged.addcmul_(levels[level], shares[level])
        return merged.to(values.dtype).view(num_tokens, -1, size)

    def _tensor(self, array: NDArray[Any]) -> Tensor:
        return torch.from_numpy(array).to(self._cache.device)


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


def _attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    tree_attention: TreeAttention,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    **_: object,
) -> tuple[Tensor, None]:
    scaling = scaling or query.shape[-1] ** -0.5
    output = tree_attention(
        module.layer_idx, query[0], key[0], value[0], scaling, sliding_window, softcap
    )
    return output[None], None


AttentionInterface.register(ATTENTION_NAME, _attend)
