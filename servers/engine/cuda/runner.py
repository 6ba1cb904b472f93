"""Runs a step with the kernels: as a graph if one fits it, and otherwise launch by launch."""

import numpy as np
import torch
from torch import Tensor

from loomwork.clients.log import log
from loomwork.servers.engine.cuda.attention import KernelAttention, queries_per_tile
from loomwork.servers.engine.cuda.graphs import Graphs
from loomwork.servers.engine.cuda.table import tabulate
from loomwork.servers.engine.forward import Forward
from loomwork.servers.engine.fused import FusedForward
from loomwork.servers.engine.hardware import is_out_of_memory
from loomwork.servers.engine.partition import Layout


class KernelRunner:
    def __init__(
        self, forward: Forward, caches: list[Tensor], samples: list[tuple[Tensor, Tensor]]
    ) -> None:
        """`samples` are one token's queries, and keys and values, in each layer."""
        self._forward, self._caches = forward, caches
        self._tile_queries = min(queries_per_tile(*each) for each in samples)
        self._graphs = None
        if isinstance(forward, FusedForward) and forward.is_static:
            try:
                self._graphs = Graphs(forward, caches, self._tile_queries)
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    raise
                log.warning("no memory for CUDA graphs, so small steps are slower: lower cache_gib")

    def __call__(self, layout: Layout, wanted: list[int]) -> Tensor:
        """The logits at the wanted tokens."""
        graphs, num_tokens = self._graphs, len(layout.slots)
        width = graphs.width_for(num_tokens) if graphs else num_tokens
        table = tabulate(layout, width, self._tile_queries)
        device = self._caches[0].device
        indexes = torch.from_numpy(np.array(wanted)).to(device, non_blocking=True)
        if graphs and graphs.can_replay(table):
            return graphs.replay(table, indexes)
        values = torch.from_numpy(table.values).to(device, non_blocking=True)
        sizes = table.num_tiles, table.num_rows, self._tile_queries
        token_ids, positions = values[: 2 * width].long().view(2, -1)

        attend = KernelAttention(values, *sizes, self._caches)
        return self._forward(token_ids, positions, indexes, attend)
