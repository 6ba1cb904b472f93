"""The forward pass of Llama and its likes, over a stock model's weights in fewer operations.

Queries, keys and values come from one product, the rotary embedding is one complex multiplication,
and the last layer's second half runs only for the tokens whose logits are wanted.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import rms_norm

from loomwork.servers.engine.architectures import FUSED, needs_float32_scores
from loomwork.servers.engine.buckets import Scoring
from loomwork.servers.engine.forward import Attend
from loomwork.servers.engine.hardware import Hardware
from loomwork.servers.engine.linear import Linear


def can_fuse(network: Any) -> bool:
    return (
        network.config.model_type in FUSED
        and network.config.hidden_act == "silu"
        and all(
            type(module) is nn.Linear  # neither quantised nor adapted
            for name, module in network.named_modules()
            if name.endswith(("_proj", "lm_head", "score"))
        )
    )


class FusedForward:
    """Takes the layers out of `network`, so that no weight is held twice."""

    def __init__(self, network: Any, head: nn.Linear, hardware: Hardware) -> None:
        body = network.model
        self._embed, self._rotary, self._norm = body.embed_tokens, body.rotary_emb, body.norm
        self._layers = []
        while body.layers:
            self._layers.append(_Layer(body.layers.pop(0), hardware))
        self._head = Linear(head.weight, head.bias, hardware)

    def __call__(self, token_ids: Tensor, positions: Tensor, wanted: Tensor, attend: Attend) -> Any:
        hidden = self._embed(token_ids)
        cos, sin = self._rotary(hidden.new_empty(0, dtype=torch.float32), positions[None])
        turns = torch.complex(cos, sin)[0, :, None, : cos.shape[-1] // 2].contiguous()
        for number, layer in enumerate(self._layers):
            queries, keys_values = layer.project(hidden, turns)
            attended = attend(number, queries, keys_values, layer.scoring)
            if layer is self._layers[-1]:
                hidden, attended = hidden[wanted], attended[wanted]
            hidden = layer.finish(hidden, attended)
        return self._head(self._norm(hidden))


class _Norm:
    """An RMS norm. For a CPU, torch has no fused one, and makes more passes than this."""

    def __init__(self, weight: Tensor, eps: float) -> None:
        self._weight, self._eps = weight, eps
        self._gains = weight.float() * len(weight) ** 0.5
        self._floor = self._gains.new_tensor((eps * len(weight)) ** 0.5)

    def __call__(self, hidden: Tensor) -> Tensor:
        if not hidden.is_cpu:
            return rms_norm(hidden, self._weight.shape, self._weight, self._eps)
        wide = hidden.to(torch.float32, copy=True)
        norms = torch.linalg.vector_norm(wide, dim=-1, keepdim=True).hypot_(self._floor)
        return wide.div_(norms).mul_(self._gains).to(hidden.dtype)


class _Layer:
    def __init__(self, stock: Any, hardware: Hardware) -> None:
        attention, mlp, config = stock.self_attn, stock.mlp, stock.self_attn.config
        self._size: int = attention.head_dim
        self._num_queries: int = config.num_attention_heads
        self._num_turned: int = self._num_queries + config.num_key_value_heads
        self._eps: float = config.rms_norm_eps
        self._first_norm = _Norm(stock.input_layernorm.weight, self._eps)
        self._second_norm = _Norm(stock.post_attention_layernorm.weight, self._eps)
        window = config.sliding_window if config.model_type == "mistral" else None
        self.scoring = Scoring(
            attention.scaling,
            getattr(attention, "sliding_window", window),
            in_float32=needs_float32_scores(config),
        )

        def join(name: str) -> Tensor:
            q, k, v = (getattr(getattr(attention, f"{x}_proj"), name) for x in "qkv")
            return torch.cat([self._pair_up(q), self._pair_up(k), v])

        bias = None if attention.q_proj.bias is None else join("bias")
        self._qkv = Linear(join("weight"), bias, hardware).forward
        self._head_norm = None
        if hasattr(attention, "q_norm"):
            of_queries = attention.q_norm.weight.repeat(self._num_queries)
            of_keys = attention.k_norm.weight.repeat(config.num_key_value_heads)
            self._head_norm = self._pair_up(torch.cat([of_queries, of_keys])).view(-1, self._size)
        self._out, self._gate, self._up, self._down = (
            Linear(each.weight, each.bias, hardware)
            for each in (attention.o_proj, mlp.gate_proj, mlp.up_proj, mlp.down_proj)
        )

    def project(self, hidden: Tensor, turns: Tensor) -> Any:
        """The queries, and the keys and values."""
        heads = self._qkv(self._first_norm(hidden)).view(hidden.shape[0], -1, self._size)
        to_turn = heads[:, : self._num_turned]
        turned = to_turn.to(torch.float32, copy=True)
        if self._head_norm is not None:
            turned = rms_norm(turned, [self._size], None, self._eps).mul_(self._head_norm)
        turned.view(torch.complex64).mul_(turns)
        to_turn.copy_(turned)
        return heads.tensor_split([self._num_queries], 1)

    def finish(self, hidden: Tensor, attended: Tensor) -> Any:
        hidden = self._out.forward(attended).add_(hidden)
        normed = self._second_norm(hidden)
        return self._down.forward(self._up.gated(normed, self._gate)).add_(hidden)

    def _pair_up(self, rows: Tensor) -> Any:
        """Put side by side the two halves of each head, which the rotation turns together.

        Queries and keys get the same order, so their products do not change.
        """
        return rows.unflatten(0, (-1, 2, self._size // 2)).transpose(1, 2).flatten(0, 2)
