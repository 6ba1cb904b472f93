"""From a step's logits to one token for each sequence."""

from collections import defaultdict

import torch
from torch import Tensor

from loomwork.servers.engine.sequence import Distribution, Pick, Sequence

_GREEDY_BELOW = 1e-5
_BLOCK = 64


def pick_tokens(
    logits: Tensor, rows: list[int], sequences: list[Sequence], eos_token_ids: list[int]
) -> list[Pick]:
    """`rows[i]` is the row of `logits` for `sequences[i]`. Siblings share their first row."""
    device = logits.device
    groups: dict[tuple[Distribution, bool], list[int]] = defaultdict(list)
    for i, sequence in enumerate(sequences):
        groups[sequence.distribution, sequence.may_stop].append(i)
    row_of = torch.tensor(rows, device=device)
    token_ids = torch.empty_like(row_of)
    for (distribution, may_stop), members in groups.items():
        own = logits.index_select(0, row_of[members])
        if not may_stop:
            own[:, eos_token_ids] = -torch.inf
        token_ids[members] = _draw(own, distribution, [sequences[i] for i in members])

    logprobs = logits.log_softmax(-1, dtype=torch.float32)
    chosen = logprobs[row_of, token_ids].tolist()
    return [
        Pick(token_id, logprob, _others(logprobs, row, sequence))
        for token_id, logprob, row, sequence in zip(
            token_ids.tolist(), chosen, rows, sequences, strict=True
        )
    ]


def _others(logprobs: Tensor, row: int, sequence: Sequence) -> dict[int, float]:
    if token_ids := list(sequence.named_token_ids):
        return dict(zip(token_ids, logprobs[row, token_ids].tolist(), strict=True))
    if sequence.num_top_logprobs:
        top = logprobs[row].topk(sequence.num_top_logprobs)
        return dict(zip(top.indices.tolist(), top.values.tolist(), strict=True))
    return {}


def _draw(logits: Tensor, distribution: Distribution, sequences: list[Sequence]) -> Tensor:
    """In vLLM's order: penalty, temperature, top-k, top-p."""
    if (penalty := distribution.repetition_penalty) != 1:
        logits = logits.float()
        for row, sequence in zip(logits, sequences, strict=True):
            seen = torch.tensor(sequence.prompt + sequence.output, device=logits.device)
            row[seen] = torch.where(row[seen] > 0, row[seen] / penalty, row[seen] * penalty)
    if distribution.temperature < _GREEDY_BELOW:
        return top_k(logits, 1)[1][:, 0]

    candidates = None
    if 0 < distribution.top_k < logits.shape[1]:
        logits, candidates = top_k(logits, distribution.top_k)
    elif distribution.top_p < 1:
        logits, candidates = logits.sort(descending=True)
    probabilities = (logits.float() / distribution.temperature).softmax(-1)
    if distribution.top_p < 1:
        probabilities *= probabilities.cumsum(-1) - probabilities < distribution.top_p
    # Inverse transform, so that each sequence's randomness is its own whatever the batch. The
    # threshold lies in (0, total], so a token of probability 0 is never the first to reach it.
    totals = probabilities.cumsum(-1)
    uniforms = torch.tensor([[1 - sequence.uniform()] for sequence in sequences])
    drawn = torch.searchsorted(totals, uniforms.to(totals.device) * totals[:, -1:])
    drawn.clamp_(max=totals.shape[1] - 1)  # NaN logits must not index out of range
    return (drawn if candidates is None else candidates.gather(1, drawn))[:, 0]


def top_k(logits: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """As `torch.topk`, but faster: the k highest lie in the k blocks with the highest maxima."""
    num_rows, size = logits.shape
    if size % _BLOCK or size <= k * _BLOCK:
        return logits.topk(k)
    blocks = logits.view(num_rows, -1, _BLOCK)
    best_blocks = blocks.amax(-1).topk(k, sorted=False).indices
    rows = torch.arange(num_rows, device=logits.device)[:, None]
    values, places = blocks[rows, best_blocks].flatten(1).topk(k)
    return values, best_blocks.gather(1, places // _BLOCK) * _BLOCK + places % _BLOCK
