"""The fused forward pass as CUDA graphs, one for each of some numbers of tokens."""

from bisect import bisect_left

import torch
from torch import Tensor

from loomwork.servers.engine.cuda.attention import KernelAttention
from loomwork.servers.engine.cuda.table import FILLING_TILES, Table
from loomwork.servers.engine.fused import FusedForward

# A larger step keeps the GPU busy for as long as Python takes to launch it.
_WIDTHS = (1, 4, 8, 16, *range(32, 256, 32), *range(256, 1025, 64))
_MAX_VALUES = 2**22
_TILES_PER_TOKEN, _ROWS_PER_TOKEN = 2, 8


class Graphs:
    """They share their table and their working memory, so only one may run at a time."""

    def __init__(self, forward: FusedForward, caches: list[Tensor], tile_queries: int) -> None:
        self._tile_queries = tile_queries
        # No tiles and no sources, at any width. A pass over that writes only to slot 0.
        self._table = caches[0].new_zeros(_MAX_VALUES, dtype=torch.int32)
        self._passes: dict[int, tuple[torch.cuda.CUDAGraph, Tensor]] = {}
        pool, stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()
        torch.cuda.synchronize()
        for width in reversed(_WIDTHS):  # so that the others fit in the memory of the first
            token_ids, positions = self._table[: 2 * width].view(2, -1)
            attend = KernelAttention(self._table, *self._limits(width), tile_queries, caches)
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.stream(stream):
                forward.body(token_ids, positions, None, attend)  # a capture cannot compile
                graph.capture_begin(pool, capture_error_mode="thread_local")
                try:
                    self._passes[width] = graph, forward.body(token_ids, positions, None, attend)
                finally:
                    graph.capture_end()
        torch.cuda.synchronize()
        self.head = forward.head

    def width_for(self, num_tokens: int) -> int:
        """With the padding that a graph needs, if there is one so wide."""
        return num_tokens if num_tokens > _WIDTHS[-1] else _WIDTHS[bisect_left(_WIDTHS, num_tokens)]

    def can_replay(self, table: Table) -> bool:
        max_tiles, max_rows = self._limits(table.width)
        fits = table.num_tiles <= max_tiles and table.num_rows <= max_rows
        return fits and table.width in self._passes and len(table.values) <= _MAX_VALUES

    def replay(self, table: Table, wanted: Tensor) -> Tensor:
        """The logits at the wanted tokens."""
        graph, hidden = self._passes[table.width]
        self._table[: len(table.values)].copy_(torch.from_numpy(table.values), non_blocking=True)
        graph.replay()
        return self.head(hidden.index_select(0, wanted))

    def _limits(self, width: int) -> tuple[int, int]:
        """The most tiles and rows."""
        spare_rows = FILLING_TILES * min(width, self._tile_queries)
        return width * _TILES_PER_TOKEN + FILLING_TILES, width * _ROWS_PER_TOKEN + spare_rows
