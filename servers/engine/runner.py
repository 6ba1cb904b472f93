"""Owns one model and its cache tensor, and computes the batches that the batcher plans."""

from typing import Any

import torch
from torch import Tensor

from loomwork.clients.errors import JobError
from loomwork.servers.engine.attention import TreeAttention
from loomwork.servers.engine.batcher import Batch
from loomwork.servers.engine.hardware import Hardware
from loomwork.servers.engine.partition import Layout, lay_out
from loomwork.servers.engine.sampler import pick_tokens
from loomwork.servers.engine.sequence import Pick

_MIN_SLOTS = 16
_MAX_SLOTS = 2**22  # bounds the bookkeeping for models with very small keys


class Runner:
    def __init__(
        self, model: Any, eos_token_ids: list[int], hardware: Hardware, cache_bytes: int
    ) -> None:
        config = model.config
        num_heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
        size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        slot_bytes = config.num_hidden_layers * 2 * num_heads * size * model.dtype.itemsize
        self.num_slots: int = min(cache_bytes // slot_bytes, _MAX_SLOTS)
        if self.num_slots < _MIN_SLOTS:
            raise JobError(f"the cache is too small: each token takes {slot_bytes} bytes")
        shape = config.num_hidden_layers, 2, num_heads, self.num_slots, size
        try:
            self._cache = torch.empty(shape, dtype=model.dtype, device=hardware.device)
        except RuntimeError as error:
            raise JobError(f"no memory for a cache of {cache_bytes / 2**30:.1f} GiB") from error
        self._model = model
        self._eos_token_ids = eos_token_ids
        self._hardware = hardware

    @torch.inference_mode()
    def run(self, batch: Batch) -> list[Pick]:
        """One forward pass. Returns a token for each of `batch.tips`, in order."""
        layout = lay_out(batch.spans)
        rows = {tip: row for row, tip in enumerate(dict.fromkeys(batch.tips.values()))}
        logits = self._forward(layout, [layout.last_index[tip] for tip in rows] or [0])
        if not rows:
            return []
        return pick_tokens(
            logits,
            [rows[tip] for tip in batch.tips.values()],
            list(batch.tips),
            self._eos_token_ids,
        )

    def _forward(self, layout: Layout, wanted: list[int]) -> Tensor:
        device = self._hardware.device
        logits: Tensor = self._model(
            input_ids=torch.tensor([layout.token_ids], device=device),
            position_ids=torch.tensor([layout.positions], device=device),
            logits_to_keep=torch.tensor(wanted, device=device),
            use_cache=False,
            tree_attention=TreeAttention(layout, self._cache, self._hardware.max_bucket_cost),
        ).logits
        return logits[0]
