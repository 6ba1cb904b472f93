"""Qwen2.5-Math-PRM's network, made of stock parts, so that it needs no remote code."""

from typing import Any

from torch import nn
from transformers import Qwen2Config, Qwen2ForTokenClassification


class Qwen2ForProcessRewardModel(Qwen2ForTokenClassification):
    _keys_to_ignore_on_load_unexpected = [r"lm_head\.weight"]  # noqa: RUF012

    def __init__(self, config: Qwen2Config) -> None:
        super().__init__(config)  # type: ignore[no-untyped-call]
        size = config.hidden_size
        self.score: Any = nn.Sequential(nn.Linear(size, size), nn.ReLU(), nn.Linear(size, 2))

    def flatten_head(self) -> None:
        """Give the head's first layer to the body, since the fast passes expect a linear head."""
        body: Any = self.base_model
        *hidden, self.score = self.score
        body.norm = nn.Sequential(body.norm, *hidden)
