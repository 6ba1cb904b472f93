"""One served model: its tokenizer, batcher and runner, advanced a step at a time."""

import math
from collections.abc import Mapping
from typing import Any

from loomwork.clients.errors import JobError
from loomwork.servers.engine import loading
from loomwork.servers.engine.batcher import Batcher
from loomwork.servers.engine.hardware import Hardware, detect
from loomwork.servers.engine.runner import Runner
from loomwork.servers.engine.sequence import Sequence


class Engine:
    def __init__(self, model: Any, tokenizer: Any, hardware: Hardware, cache_bytes: int) -> None:
        eos_token_ids = loading.eos_token_ids(model, tokenizer)
        self._eos_token_ids = frozenset(eos_token_ids)
        self._runner = Runner(model, eos_token_ids, hardware, cache_bytes)
        self.batcher = Batcher(
            self._runner.num_slots, hardware.max_sequences, hardware.max_step_tokens
        )
        self.tokenizer = tokenizer
        self.vocab_size: int = model.config.vocab_size
        # Whatever fits the context also fits the cache, so every accepted request can finish.
        self.context_tokens = min(loading.context_length(model.config), self._runner.num_slots)
        self.max_in_flight = hardware.max_in_flight
        self.description = f"{hardware.device.type}, {str(model.dtype).removeprefix('torch.')}"
        self.num_generated_tokens = 0

    @property
    def has_work(self) -> bool:
        return bool(self.batcher.waiting or self.batcher.running)

    def step(self) -> list[Sequence]:
        """Compute one batch, and return the sequences that it finished."""
        batch = self.batcher.plan()
        for sequence, pick in zip(batch.tips, self._runner.run(batch), strict=True):
            if math.isnan(pick.logprob):
                # It has spread to cached tokens that other requests share.
                raise JobError(f"the model gave NaN on {self.description}; use a wider dtype")
            sequence.append(pick, pick.token_id in self._eos_token_ids)
        self.batcher.complete(batch)
        self.num_generated_tokens += len(batch.tips)
        return [sequence for sequence in batch.tips if sequence.finish_reason]


def load_engines(dtypes: Mapping[str, str], cache_gib: float | None) -> dict[str, Engine]:
    """An engine for each model name, each with a cache of `cache_gib`."""
    hardware = detect()
    loaded = {name: loading.load(name, dtype, hardware) for name, dtype in dtypes.items()}
    cache_bytes = int(cache_gib * 2**30) if cache_gib else hardware.default_cache_bytes(len(loaded))
    return {name: Engine(*parts, hardware, cache_bytes) for name, parts in loaded.items()}
