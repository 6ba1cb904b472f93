"""From a step's logits to one token for each sequence."""

import itertools
from collections import defaultdict
from collections.abc import Callable
from functools import cache
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from loomwork.servers.engine.exponentials import LOG2_E, exponentiate_
from loomwork.servers.engine.grammar import Guide
from loomwork.servers.engine.sequence import Distribution, Pick, Sequence

_FOLDS = 4  # halvings, in each round of `top_k`
# Rows are converted to float32 a few at a time, so that they stay in a CPU's cache.
_CPU_CHUNK_LOGITS = 2**19


class Position(Protocol):
    """The place of a token that is to be picked, such as the end of a `Sequence`."""

    @property
    def distribution(self) -> Distribution: ...
    @property
    def may_stop(self) -> bool: ...
    @property
    def tokens(self) -> list[int]: ...
    @property
    def num_top_logprobs(self) -> int: ...
    @property
    def named_token_ids(self) -> tuple[int, ...]: ...
    @property
    def guide(self) -> Guide | None: ...


class Odds(NamedTuple):
    """For each row, the tokens that the filters leave, and their probabilities."""

    probabilities: Tensor
    token_ids: Tensor


def pick_tokens(
    logits: Tensor, rows: list[int], sequences: list[Sequence], eos_token_ids: list[int]
) -> list[Pick]:
    """`rows[i]` is the row of `logits` for `sequences[i]`. This may overwrite the logits."""
    return pick_by(_sample, logits, rows, sequences, eos_token_ids)


def pick_by[P: Position](
    choose: Callable[[Odds, list[P]], Tensor],
    logits: Tensor,
    rows: list[int],
    positions: list[P],
    eos_token_ids: list[int],
) -> list[Pick]:
    """`choose` gives the token ids for positions that have equal distributions."""
    groups: dict[tuple[Distribution, bool, bool], list[int]] = defaultdict(list)
    for i, position in enumerate(positions):
        groups[position.distribution, position.may_stop, position.guide is None].append(i)
    row_of = torch.tensor(rows, device=logits.device)
    normalisers = _log_normalisers(logits)[row_of]
    others = _others(logits, row_of, normalisers, positions)
    token_ids = torch.empty_like(row_of)
    is_one_to_one = len(groups) == 1 and rows == list(range(len(logits)))
    for members in groups.values():
        alike = [positions[i] for i in members]
        own = logits if is_one_to_one else logits.index_select(0, row_of[members])
        if guides := [position.guide for position in alike if position.guide]:
            _keep_to_guides_(own, guides, eos_token_ids)
        token_ids[members] = choose(_odds(forbid_(own, alike[0], eos_token_ids), alike), alike)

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


def _rows_at_a_time(logits: Tensor) -> int:
    return -(-_CPU_CHUNK_LOGITS // logits.shape[1]) if logits.is_cpu else len(logits)


def _log_normalisers(logits: Tensor) -> Tensor:
    num_rows = _rows_at_a_time(logits)
    shifts, sums = logits.new_empty(2, len(logits), 1, dtype=torch.float32)
    for chunk, *results in zip(*(x.split(num_rows) for x in (logits, shifts, sums)), strict=True):
        exponentiate_(chunk.to(torch.float32, copy=True), 1, *results)
    return torch.log(sums).sub_(shifts / LOG2_E)[:, 0]


def _others[P: Position](
    logits: Tensor, row_of: Tensor, normalisers: Tensor, positions: list[P]
) -> list[dict[int, float]]:
    """The log-probabilities that each position wants besides its own token's."""
    groups: dict[tuple[int, ...] | int, list[int]] = defaultdict(list)
    for i, position in enumerate(positions):
        if wanted := position.named_token_ids or position.num_top_logprobs:
            groups[wanted].append(i)
    others: list[dict[int, float]] = [{} for _ in positions]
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


def _sample(odds: Odds, sequences: list[Sequence]) -> Tensor:
    return draw(odds, [sequence.uniform() for sequence in sequences])


def forbid_(logits: Tensor, position: Position, eos_token_ids: list[int]) -> Tensor:
    """Leave only the tokens that may come at `position`. This may overwrite the logits."""
    if not position.may_stop:
        logits[:, eos_token_ids] = -torch.inf
    if allowed := list(position.distribution.allowed_token_ids):
        logits, unmasked = torch.full_like(logits, -torch.inf), logits
        logits[:, allowed] = unmasked[:, allowed]
    return logits


def _keep_to_guides_(logits: Tensor, guides: list[Guide], eos_token_ids: list[int]) -> None:
    """The masks reach the device as bits, and each byte there becomes eight biases."""
    width = logits.shape[1]
    bits = bytearray().join(guide.allowed(width, eos_token_ids) for guide in guides)
    masks = torch.frombuffer(bits, dtype=torch.uint8).view(len(guides), -1).to(logits.device)
    table, num_rows = _biases_by_byte(logits.dtype, logits.device), _rows_at_a_time(logits)
    for chunk, own in zip(logits.split(num_rows), masks.split(num_rows), strict=True):
        chunk += table.index_select(0, own.flatten().int()).view(len(chunk), -1)[:, :width]


@cache
def _biases_by_byte(dtype: torch.dtype, device: torch.device) -> Tensor:
    biases = [[0 if byte >> bit & 1 else -torch.inf for bit in range(8)] for byte in range(256)]
    return torch.tensor(biases, dtype=dtype, device=device)


def _odds[P: Position](logits: Tensor, positions: list[P]) -> Odds:
    """In vLLM's order: penalty, temperature, top-k, top-p."""
    distribution = positions[0].distribution
    if (penalty := distribution.repetition_penalty) != 1:
        logits = logits.to(torch.float32, copy=True)
        for row, position in zip(logits, positions, strict=True):
            seen = torch.tensor(position.tokens, device=logits.device)
            row[seen] = torch.where(row[seen] > 0, row[seen] / penalty, row[seen] * penalty)
    if distribution.is_greedy:
        token_ids = top_k(logits, 1)[1]
        return Odds(torch.ones_like(token_ids, dtype=torch.float32), token_ids)

    if 0 < distribution.top_k < logits.shape[1]:
        logits, token_ids = top_k(logits, distribution.top_k)
    elif distribution.top_p < 1:
        logits, token_ids = logits.sort(descending=True)
    else:
        token_ids = torch.arange(logits.shape[1], device=logits.device).expand_as(logits)
    probabilities = (logits.float() / distribution.temperature).softmax(-1)
    if distribution.top_p < 1:
        probabilities *= probabilities.cumsum(-1) - probabilities < distribution.top_p
        probabilities /= probabilities.sum(-1, keepdim=True)
    return Odds(probabilities, token_ids)


def draw(odds: Odds, uniforms: list[float]) -> Tensor:
    """By inverse transform, so that each sequence's randomness is its own whatever the batch."""
    if odds.token_ids.shape[1] == 1:
        return odds.token_ids[:, 0]
    # The threshold lies in (0, total], so a token of probability 0 is never the first to reach it.
    totals = odds.probabilities.cumsum(-1)
    shares = torch.tensor([[1 - uniform] for uniform in uniforms], device=totals.device)
    drawn = torch.searchsorted(totals, shares * totals[:, -1:])
    drawn.clamp_(max=totals.shape[1] - 1)  # NaN logits must not index out of range
    return odds.token_ids.gather(1, drawn)[:, 0]


def top_logprobs(logits: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Each row's `k` highest, or all that it has, and their token ids."""
    values, token_ids = top_k(logits, min(k, logits.shape[1]))
    return values - _log_normalisers(logits)[:, None], token_ids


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
