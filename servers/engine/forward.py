"""A stock transformers model's forward pass over one flat row of tokens, with our attention."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface

from loomwork.servers.engine.architectures import needs_float32_scores
from loomwork.servers.engine.buckets import Scoring

ATTENTION_NAME = "loomwork_tree"

# From a layer's number, its queries, and its keys and values, to what the queries attend to.
type Attend = Callable[[int, Tensor, Tensor, Scoring], Tensor]
# From token ids, their positions and the indexes of the wanted ones, to the logits at those.
type Forward = Callable[[Tensor, Tensor, Tensor, Attend], Tensor]


def stock_forward(network: Any, is_classifier: bool) -> Forward:
    def forward(token_ids: Tensor, positions: Tensor, wanted: Tensor, attend: Attend) -> Any:
        inputs = {
            "input_ids": token_ids[None],
            "position_ids": positions[None],
            "use_cache": False,
            "tree_attention": attend,
        }
        if is_classifier:
            hidden = network.base_model(**inputs).last_hidden_state[0]
            return network.score(hidden[wanted.to(hidden.device)])
        # A list indexes any device. accelerate would move a tensor to the first one.
        return network(**inputs, logits_to_keep=wanted.tolist()).logits[0]

    return forward


def _attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    tree_attention: Attend,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    **_: object,
) -> tuple[Tensor, None]:
    in_float32 = needs_float32_scores(module.config)
    how = Scoring(scaling or query.shape[-1] ** -0.5, sliding_window, softcap, in_float32)
    query, key, value = (each[0].transpose(0, 1).to(value.dtype) for each in (query, key, value))
    output = tree_attention(module.layer_idx, query, torch.cat([key, value], 1), how)
    return output.view(1, *query.shape), None


AttentionInterface.register(ATTENTION_NAME, _attend)
