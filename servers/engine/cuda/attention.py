"""Attention over the trie in three kernels a layer, which read keys where they lie in the cache.

Within a tile this is FlashAttention's running softmax, in base 2 and with float32 scores. The query
heads that share a key-value head are folded into the tile's rows.
"""

# Triton comes only with torch for CUDA, and has no types.
# mypy: disable-error-code="import-not-found, import-untyped, untyped-decorator"

import torch
import triton
import triton.language as tl
from torch import Tensor

from loomwork.servers.engine.buckets import Scoring
from loomwork.servers.engine.cache import PAGE_SLOTS
from loomwork.servers.engine.exponentials import LOG2_E

_TILE_ROWS = 64
# Of a tile's queries, and of the keys taken at once. Some cards have only 99 KiB of shared memory.
_BLOCK_BYTES = 2**14
_MERGED_HEADS = 8
_NO_WINDOW = 2**30
_PAGE = tl.constexpr(PAGE_SLOTS)
_LOG2_E = tl.constexpr(LOG2_E)
_LOWEST = tl.constexpr(-1e30)  # finite, so that a query which sees no key gets 0 instead of NaN


def queries_per_tile(queries: Tensor, keys_values: Tensor) -> int:
    """For a layer with such queries, and keys and values."""
    group = 2 * queries.shape[-2] // keys_values.shape[-2]
    row_bytes = _padded(queries.shape[-1]) * keys_values.itemsize
    return max(1, min(_TILE_ROWS, _BLOCK_BYTES // row_bytes) // group)


class KernelAttention:
    """What it launches depends on these sizes alone, which may exceed those in the table."""

    def __init__(
        self, table: Tensor, num_tiles: int, num_rows: int, tile_queries: int, caches: list[Tensor]
    ) -> None:
        self._table, self._caches = table, caches
        self._num_tiles, self._num_rows, self._tile_queries = num_tiles, num_rows, tile_queries

    def __call__(self, layer: int, queries: Tensor, keys_values: Tensor, how: Scoring) -> Tensor:
        """From [tokens, heads, size] to [tokens, heads * size]."""
        table, cache = self._table, self._caches[layer]
        width, num_heads, size = queries.shape
        num_key_heads, lanes = keys_values.shape[1] // 2, _padded(size)
        group = num_heads // num_key_heads
        queries, keys_values = queries.flatten(1), keys_values.flatten(1)
        rows = queries.new_empty(self._num_rows, num_heads, size)
        log_sums = queries.new_empty(self._num_rows, num_heads, dtype=torch.float32)
        merged = queries.new_empty(queries.shape)
        _write[width,](
            table,
            width,
            keys_values,
            keys_values.stride(0),
            cache,
            NUM_HEADS=2 * num_key_heads,
            HEADS=_padded(2 * num_key_heads),
            SIZE=size,
            LANES=lanes,
        )
        _attend[self._num_tiles * num_key_heads,](
            table,
            width,
            queries,
            queries.stride(0),
            cache,
            rows,
            log_sums,
            float(how.scaling),
            how.window or _NO_WINDOW,
            SOFTCAP=how.softcap or 0.0,
            KEY_HEADS=num_key_heads,
            GROUP=group,
            SIZE=size,
            LANES=lanes,
            ROWS=_padded(self._tile_queries * group),
            KEYS=min(64, max(16, _BLOCK_BYTES // (lanes * cache.itemsize))),
            num_stages=1 if cache.dtype == torch.float32 else 3,
        )
        _merge[width, -(-num_heads // _MERGED_HEADS)](
            table,
            width,
            rows,
            log_sums,
            merged,
            NUM_HEADS=num_heads,
            HEADS=_MERGED_HEADS,
            SIZE=size,
            LANES=lanes,
        )
        return merged


def _padded(count: int) -> int:
    """A block's sides are powers of two, and those of a product at least 16."""
    return max(16, 1 << (count - 1).bit_length())


@triton.jit
def _cache_rows(slots: tl.tensor, heads: tl.tensor, NUM_HEADS: tl.constexpr) -> tl.tensor:
    """As `cache.rows_of`. A layer's cache may have more elements than 32 bits can count."""
    return (slots % _PAGE + (slots // _PAGE * NUM_HEADS + heads) * _PAGE).to(tl.int64)


@triton.jit(do_not_specialize=["width"])
def _write(
    table: tl.tensor,
    width: tl.tensor,
    keys_values: tl.tensor,
    stride: tl.tensor,
    cache: tl.tensor,
    NUM_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    token = tl.program_id(0)
    slot = tl.load(table + 2 * width + token)
    heads, lanes = tl.arange(0, HEADS)[:, None], tl.arange(0, LANES)[None, :]
    is_real = (slot >= 0) & (heads < NUM_HEADS) & (lanes < SIZE)
    own = tl.load(keys_values + token * stride + heads * SIZE + lanes, is_real)
    tl.store(cache + _cache_rows(slot, heads, NUM_HEADS) * SIZE + lanes, own, is_real)


@triton.jit(do_not_specialize=["width", "window"])
def _attend(
    table: tl.tensor,
    width: tl.tensor,
    queries: tl.tensor,
    stride: tl.tensor,
    cache: tl.tensor,
    rows: tl.tensor,
    log_sums: tl.tensor,
    scaling: tl.tensor,
    window: tl.tensor,
    SOFTCAP: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    LANES: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    number, key_head = tl.program_id(0) // KEY_HEADS, tl.program_id(0) % KEY_HEADS
    if number >= tl.load(table + 5 * width):
        return
    tile = table + 5 * width + 1 + 6 * number
    num_queries, slots = tl.load(tile + 1), table + tl.load(tile + 2)
    offsets, heads = tl.arange(0, ROWS) // GROUP, key_head * GROUP + tl.arange(0, ROWS) % GROUP
    tokens = tl.load(tile) + tl.minimum(offsets, num_queries - 1)  # padding repeats the last
    lanes = tl.arange(0, LANES)[None, :]
    own = tl.load(queries + (tokens * stride + heads * SIZE)[:, None] + lanes, lanes < SIZE, 0.0)
    lasts = tl.load(table + width + tokens) - tl.load(tile + 4)  # the last key that each sees
    end = tl.minimum(tl.load(tile + 3), tl.max(lasts) + 1)
    lasts_here = tl.minimum(lasts, end - 1)

    highest = tl.full([ROWS], _LOWEST, tl.float32)
    sums = tl.zeros([ROWS], tl.float32)
    outputs = tl.zeros([ROWS, LANES], tl.float32)
    for start in range(tl.maximum(0, tl.min(lasts) + 1 - window), end, KEYS):
        keys = start + tl.arange(0, KEYS)
        # Padding repeats a real key, since the rest of the cache is uninitialised memory.
        places = _cache_rows(tl.load(slots + tl.minimum(keys, end - 1)), key_head, 2 * KEY_HEADS)
        entries = cache + places[:, None] * SIZE + lanes
        block = tl.load(entries, lanes < SIZE, 0.0)
        scores = tl.dot(own, tl.trans(block), input_precision="tf32x3")
        if SOFTCAP > 0:
            tanh = 2 * tl.sigmoid(scores * (2 * scaling / SOFTCAP)) - 1
            scores = tanh * (SOFTCAP * _LOG2_E)
        else:
            scores *= scaling * _LOG2_E
        is_seen = (keys[None, :] <= lasts_here[:, None]) & (keys[None, :] > lasts[:, None] - window)
        scores = tl.where(is_seen, scores, -float("inf"))
        higher = tl.maximum(highest, tl.max(scores, 1))
        weights, decay = tl.exp2(scores - higher[:, None]), tl.exp2(highest - higher)
        highest, sums = higher, sums * decay + tl.sum(weights, 1)
        block = tl.load(entries + KEY_HEADS * _PAGE * SIZE, lanes < SIZE, 0.0)
        outputs *= decay[:, None]
        outputs = tl.dot(weights.to(block.dtype), block, outputs, input_precision="tf32x3")

    sums = tl.where(sums == 0, 1.0, sums)
    targets = (tl.load(tile + 5) + offsets).to(tl.int64) * (KEY_HEADS * GROUP) + heads
    tl.store(log_sums + targets, highest + tl.log2(sums), offsets < num_queries)
    is_real = (offsets < num_queries)[:, None] & (lanes < SIZE)
    tl.store(rows + targets[:, None] * SIZE + lanes, outputs / sums[:, None], is_real)


@triton.jit(do_not_specialize=["width"])
def _merge(
    table: tl.tensor,
    width: tl.tensor,
    rows: tl.tensor,
    log_sums: tl.tensor,
    merged: tl.tensor,
    NUM_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    token = tl.program_id(0)
    heads = tl.program_id(1) * HEADS + tl.arange(0, HEADS)[:, None]
    lanes = tl.arange(0, LANES)[None, :]
    is_real = (heads < NUM_HEADS) & (lanes < SIZE)
    highest = tl.full([HEADS, 1], _LOWEST, tl.float32)
    sums = tl.zeros([HEADS, 1], tl.float32)
    outputs = tl.zeros([HEADS, LANES], tl.float32)
    for source in range(tl.load(table + 3 * width + token), tl.load(table + 4 * width + token)):
        places = tl.load(table + source).to(tl.int64) * NUM_HEADS + heads
        log_sum = tl.load(log_sums + places, heads < NUM_HEADS, 0.0)
        higher = tl.maximum(highest, log_sum)
        weight, decay = tl.exp2(log_sum - higher), tl.exp2(highest - higher)
        highest, sums = higher, sums * decay + weight
        outputs = outputs * decay + weight * tl.load(rows + places * SIZE + lanes, is_real, 0.0)
    outputs /= tl.where(sums == 0, 1.0, sums)
    tl.store(merged + (token * NUM_HEADS + heads) * SIZE + lanes, outputs, is_real)
