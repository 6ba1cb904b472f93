"""From the members' logits to a pair's tokens, for a batch of drafts.

A routed draft, drawn from the small model's distribution q, is accepted with probability
min(1, p / q), and otherwise replaced by a draw from max(p - q, 0). The token then follows the
method's distribution p exactly, and differs from the small model's own as seldom as any draw from
p can. Greedy decoding is the case in which p and q are certain.
"""

import math
from dataclasses import replace

import msgspec
import torch
from tokenizers import Tokenizer
from torch import Tensor

from loomwork.clients import wire
from loomwork.clients.requests import Route
from loomwork.orchestrator.settings.collaborate import CollaborateSettings
from loomwork.servers.engine.pair.line import Draft
from loomwork.servers.engine.pair.methods import combine
from loomwork.servers.engine.pair.routers import Router
from loomwork.servers.engine.sampler import Odds, draw, pick_by, top_logprobs
from loomwork.servers.engine.sequence import Outcome, Pick
from loomwork.servers.engine.text import token_text

_NAN = "a model of the pair gave NaN; use a wider dtype"
_TRACE_DECIMALS = 4


class Decoder:
    def __init__(
        self,
        settings: CollaborateSettings,
        router: Router,
        eos_token_ids: list[int],
        tokenizer: Tokenizer,
    ) -> None:
        self.settings = settings
        self.tokenizer = tokenizer
        self._router = router
        self._eos_token_ids = eos_token_ids

    def draft(self, drafts: list[Draft], logits: Tensor) -> None:
        """Fill in each from its row of the small model's logits. Some are decided at once."""
        rows = list(range(len(drafts)))
        picks = pick_by(_propose, logits.clone(), rows, drafts, self._eos_token_ids)
        for draft, row, pick, answer in zip(
            drafts, logits, picks, self._router(logits), strict=True
        ):
            draft.logits, draft.pick, draft.is_routed = row, pick, answer is True
            if math.isnan(pick.logprob):
                draft.outcome = _NAN
            elif isinstance(answer, str):
                draft.outcome = answer
            elif not (draft.is_routed or draft.trace_top_k):
                draft.outcome = _routed_so(pick, Route.SMALL)

    def check(self, drafts: list[Draft], large: Tensor, untuned: Tensor | None = None) -> None:
        """Decide each, from its rows of the other members' logits."""
        outcomes = [_routed_so(draft.pick, Route.SMALL) for draft in drafts]
        if rows := [i for i, draft in enumerate(drafts) if draft.is_routed]:
            routed = [drafts[i] for i in rows]
            own = (each[rows] for each in (large, untuned) if each is not None)
            logits = combine(self.settings, routed, self._eos_token_ids, *own)
            picks = pick_by(_verify, logits, list(range(len(rows))), routed, self._eos_token_ids)
            for i, pick in zip(rows, picks, strict=True):
                agrees = pick.token_id == drafts[i].pick.token_id
                outcomes[i] = _routed_so(pick, Route.AGREED if agrees else Route.MISMATCHED)
        for i, (draft, outcome) in enumerate(zip(drafts, outcomes, strict=True)):
            if math.isnan(outcome.logprob):
                draft.outcome = _NAN
            else:
                draft.outcome = self._traced(outcome, draft, large[i])

    def _traced(self, pick: Pick, draft: Draft, large: Tensor) -> Outcome:
        if not draft.trace_top_k:
            return pick
        both = torch.stack([draft.logits.float(), large.float()])
        logprobs, token_ids = top_logprobs(both, draft.trace_top_k)
        if logprobs.isnan().any():
            return _NAN
        rounded = logprobs.cpu().double().clamp_(min=wire.LOGPROB_FLOOR)
        token = wire.TracedToken(
            pick.token_id,
            token_text(pick.token_id, self.tokenizer),
            draft.is_routed,
            pick.route == Route.MISMATCHED,
            *map(
                wire.Likeliest, token_ids.tolist(), rounded.round(decimals=_TRACE_DECIMALS).tolist()
            ),
        )
        return replace(pick, trace=msgspec.json.encode(token))


def _routed_so(pick: Pick, route: Route) -> Pick:
    """A token that the method rules out is not listed among the others."""
    others = {token_id: value for token_id, value in pick.others.items() if value > -math.inf}
    return Pick(pick.token_id, pick.logprob, others, pick.is_eos, route=route)


def _propose(odds: Odds, drafts: list[Draft]) -> Tensor:
    for draft, own in zip(drafts, map(Odds, *odds), strict=True):
        draft.odds = own
    return draw(odds, [draft.draws.to_draft for draft in drafts])


def _verify(target: Odds, drafts: list[Draft]) -> Tensor:
    p, candidates = target
    if drafts[0].distribution.is_greedy:
        return candidates[:, 0]
    probabilities, token_ids = map(torch.stack, zip(*(each.odds for each in drafts), strict=True))
    q = p.new_zeros(len(drafts), len(drafts[0].logits)).scatter_(1, token_ids, probabilities)
    drafted = candidates.new_tensor([[each.pick.token_id] for each in drafts])
    bars = p.new_tensor([[each.draws.to_accept] for each in drafts]) * q.gather(1, drafted)
    is_accepted = (p * (candidates == drafted)).sum(-1) > bars[:, 0]
    rest = p.sub(q.gather(1, candidates)).clamp_(min=0)
    replacements = draw(Odds(rest, candidates), [each.draws.to_replace for each in drafts])
    # Nothing is left only where p and q differ by rounding alone.
    return torch.where(is_accepted | (rest.sum(-1) == 0), drafted[:, 0], replacements)
