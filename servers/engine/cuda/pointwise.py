"""The fused forward pass's work on single elements, each in one pass over memory."""

# Triton comes only with torch for CUDA, and has no types.
# mypy: disable-error-code="import-not-found, import-untyped, untyped-decorator"

import torch
import triton
import triton.language as tl
from torch import Tensor

_BLOCK = 2048
_TURNED_HEADS = 8


def gate_(gates: Tensor, values: Tensor) -> Tensor:
    """Overwrite `gates` with `silu(gates) * values`. Both are contiguous."""
    _gate[-(-gates.numel() // _BLOCK),](gates, values, gates.numel(), BLOCK=_BLOCK)
    return gates


def turn_(heads: Tensor, turns: Tensor, gains: Tensor | None, eps: float) -> None:
    """Multiply [tokens, heads, size], as complex numbers, by each token's turns.

    With `gains`, each head goes through an RMS norm first.
    """
    num_tokens, num_heads, size = heads.shape
    _turn[num_tokens, -(-num_heads // _TURNED_HEADS)](
        heads,
        heads.stride(0),
        torch.view_as_real(turns),
        gains,
        eps,
        NUM_HEADS=num_heads,
        HEADS=_TURNED_HEADS,
        SIZE=size,
        LANES=1 << (size - 1).bit_length(),
    )


@triton.jit
def _gate(gates: tl.tensor, values: tl.tensor, count: tl.tensor, BLOCK: tl.constexpr) -> None:
    places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    own = tl.load(gates + places, places < count).to(tl.float32)
    gated = own * tl.sigmoid(own) * tl.load(values + places, places < count)
    tl.store(gates + places, gated, places < count)


@triton.jit
def _turn(
    entries: tl.tensor,
    stride: tl.tensor,
    turns: tl.tensor,
    gains: tl.tensor,
    eps: tl.tensor,
    NUM_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    token = tl.program_id(0)
    heads = tl.program_id(1) * HEADS + tl.arange(0, HEADS)[:, None]
    lanes = tl.arange(0, LANES)[None, :]
    places, is_real = heads * SIZE + lanes, (heads < NUM_HEADS) & (lanes < SIZE)
    own = tl.load(entries + token * stride + places, is_real, 0.0).to(tl.float32)
    if gains is not None:
        own *= tl.rsqrt(tl.sum(own * own, 1) / SIZE + eps)[:, None]
        own *= tl.load(gains + places, is_real, 0.0)
    x, y = tl.split(tl.reshape(own, [HEADS, LANES // 2, 2]))
    turn = tl.load(turns + token * SIZE + lanes, lanes < SIZE, 0.0)
    cos, sin = tl.split(tl.reshape(turn, [1, LANES // 2, 2]))
    turned = tl.reshape(tl.join(x * cos - y * sin, x * sin + y * cos), [HEADS, LANES])
    tl.store(entries + token * stride + places, turned, is_real)
