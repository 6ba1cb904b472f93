"""From a step's logits to one token for each sequence."""

import itertools
from collections import defaultdict

import torch
from torch import Tensor

from loomwork.servers.engine.exponentials import LOG2_E, exponentiate_
from loomwork.servers.engine.sequence import Distribution, Pick, Sequence

_GREEDY_BELOW = 1e-5
_FOLDS = 4  # halvings, in each round of `top_k`
# Rows are converted to float32 a few at a time, so that they stay in a CPU's cache.
_CPU_CHUNK_LOGITS = 2**19


def pick_tokens(
    logits: Tensor, rows: list[int], sequences: list[Sequence], eos_token_ids: list[int]
) -> list[Pick]:
    """`rows[i]` is the row of `logits` for `sequences[i]`. This may overwrite the logits."""
    groups: dict[tuple[Distribution, bool], list[int]] = defaultdict(list)
    for i, sequence in enumerate(sequences):
        groups[sequence.distribution, sequence.may_stop].append(i)
    row_of = torch.tensor(rows, device=logits.device)
    normalisers = _log_normalisers(logits)[row_of]
    others = _others(logits, row_of, normalisers, sequences)
    token_ids = torch.empty_like(row_of)
    is_one_to_one = len(groups) == 1 and rows == list(range(len(logits)))
    for (distribution, may_stop), members in groups.items():
        own = logits if is_one_to_one else logits.index_select(0, row_of[members])
        if not may_stop:
            own[:, eos_token_ids] = -torch.inf
        token_ids[members] = _draw(own, distribution, [sequences[i] for i in members])

    chosen = (logits[row_of, token_ids] - normalisers).tolist()
    drawn = token_ids.tolist()
    return list(map(Pick, drawn, chosen, others, map(eos_token_ids.__contains__, drawn)))


def score_prompt(sequence: Sequence, logits: Tensor, start: int) -> None:
    """Set the picks for a prompt's tokens, from the logits at positions `start` onwards."""
    token_ids = sequence.prompt[start + 1 : start + 1 + len(logits)]
    if not token_ids:
        return
    logits = logits[: len(token_ids)]
    normalisers = _log_normalisers(logits)[:, None]
    own = logits.gather(1, torch.tensor(token_ids, device=logits.device)[:, None])
    top, top_ids = top_k(logits, sequence.num_top_prompt_logprobs or 0)
    sequence.prompt_picks[start:] = map(
        Pick,
        token_ids,
        (own - normalisers)[:, 0].tolist(),
        map(dict, map(zip, top_ids.tolist(), (top - normalisers).tolist())),
        itertools.repeat(False),
        (logits >= own).sum(-1).tolist(),
    )


def _log_normalisers(logits: Tensor) -> Tensor:
    num_rows = -(-_CPU_CHUNK_LOGITS // logits.shape[1]) if logits.is_cpu else len(logits)
    shifts, sums = logits.new_empty(2, len(logits), 1, dtype=torch.float32)
    for chunk, *results in zip(*(x.split(num_rows) for x in (logits, shifts, sums)), strict=True):
        exponentiate_(chunk.to(torch.float32, copy=True), 1, *results)
    return torch.log(sums).sub_(shifts / LOG2_E)[:, 0]


def _others(
    logits: Tensor, row_of: Tensor, normalisers: Tensor, sequences: list[Sequence]
) -> list[dict[int, float]]:
    """The log-probabilities that each sequence wants besides its own token's."""
    groups: dict[tuple[int, ...] | int, list[int]] = defaultdict(list)
    for i, sequence in enumerate(sequences):
        if wanted := sequence.named_token_ids or sequence.num_top_logprobs:
            groups[wanted].append(i)
    others: list[dict[int, float]] = [{} for _ in sequences]
    for wanted, members in groups.items():
        rows = row_of[members]
        if isinstance(wanted, int):
            values, token_ids = top_k(logits[rows], min(wanted, logits.shape[1]))
        else:
            token_ids = torch.tensor(wanted, device=logits.device).expand(len(members), -1)
            values = logits[rows[:, None], token_ids]
        logprobs = (values - normalisers[members, None]).tolist()
        for i, own_ids, own in zip(members, token_ids.tolist(), logprobs, strict=True):
            others[i] = dict(zip(own_ids, own, strict=True))
    return others


def _draw(logits: Tensor, distribution: Distribution, sequences: list[Sequence]) -> Tensor:
    """In vLLM's order: allowed tokens, penalty, temperature, top-k, top-p."""
    if allowed := list(distribution.allowed_token_ids):
        logits, unmasked = torch.full_like(logits, -torch.inf), logits
        logits[:, allowed] = unmasked[:, allowed]
    if (penalty := distribution.repetition_penalty) != 1:
        logits = logits.to(torch.float32, copy=True)
        for row, sequence in zip(logits, sequences, strict=True):
            seen = torch.tensor(sequence.tokens, device=logits.device)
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
    """As `torch.topk`, but faster: the k highest lie in the k groups with the highest maxima."""
    size, group_size = logits.shape[1], 2**_FOLDS
    if not k or size < 2 * k * group_size:
        return logits.topk(k)
    num_groups = size // group_size
    maxima = logits[:, : num_groups * group_size]
    for _ in range(_FOLDS):
        maxima = torch.maximum(*maxima.chunk(2, dim=1))
    columns = torch.arange(size, device=logits.device)
    members = top_k(maxima, k)[1][:, :, None] + columns[:group_size] * num_groups
    left_over = columns[num_groups * group_size :].expand(len(logits), -1)
    candidates = torch.cat([members.flatten(1), left_over], dim=1)
    values, places = logits.gather(1, candidates).float().topk(k)
    return values, candidates.gather(1, places)
