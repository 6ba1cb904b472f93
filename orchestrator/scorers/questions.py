"""Scores a response by a judge's log-odds of giving the wanted answer to each question."""

import math
from collections.abc import Sequence
from functools import cached_property
from operator import mul
from typing import Self

from loomwork.clients.model import Model
from loomwork.clients.requests import Prompt
from loomwork.orchestrator.logspace import logsumexp
from loomwork.orchestrator.scheduler import Ticket
from loomwork.orchestrator.scorers import Case, Scorer
from loomwork.orchestrator.scorers.judges import Verdict
from loomwork.orchestrator.scorers.panel import EVERY_CRITERION, Panel, create_panel
from loomwork.orchestrator.settings.questions import QuestionsSettings
from loomwork.orchestrator.tree import Score


class QuestionScorer:
    def __init__(
        self, settings: QuestionsSettings, panel: Panel, which: slice = EVERY_CRITERION
    ) -> None:
        """For only some of the questions, `weight` is their share of the whole scorer's."""
        self.settings = settings
        self._panel = panel
        self._which = which
        criteria = settings.criteria
        own_weight = sum(criterion.weight for criterion in criteria[which])
        self.weight = settings.weight * (own_weight / sum(each.weight for each in criteria))
        self._signs = [(each.name, 1 if each.wants_yes else -1) for each in criteria[which]]
        self._shares = [each.weight / own_weight if own_weight else 1 for each in criteria[which]]
        self._is_mean = settings.combine == "mean"

    @classmethod
    async def create(cls, settings: QuestionsSettings, model: Model, ticket: Ticket) -> Self:
        panel, settings = await create_panel(settings, model, ticket)
        return cls(settings, panel)

    async def score(self, case: Case, responses: Sequence[str]) -> list[Score]:
        answers = await self._panel.ask(case, responses, self._which)
        return [self._to_score(verdicts, is_cut) for verdicts, is_cut in answers]

    async def prompts_for(self, case: Case, response: str) -> list[Prompt]:
        prompts, _ = await self._panel.prompts.write(case, [response], self._which)
        return prompts

    def split(self) -> Sequence[Scorer]:
        return self._parts

    @cached_property
    def _parts(self) -> Sequence[Scorer]:
        if not self._is_mean or (n := len(self._signs)) == 1:
            return [self]
        return [QuestionScorer(self.settings, self._panel, slice(i, i + 1)) for i in range(n)]

    def _to_score(self, verdicts: Sequence[Verdict], truncated: bool) -> Score:
        parts, coverage, num_prompt_tokens = {}, {}, 0
        for (name, sign), verdict in zip(self._signs, verdicts, strict=True):
            log_odds, coverage[name], num_tokens = verdict
            parts[name] = sign * log_odds
            num_prompt_tokens += num_tokens
        if self._is_mean:
            value = sum(map(mul, self._shares, parts.values()))
        else:
            weighted = zip(self._shares, parts.values(), strict=True)
            value = -logsumexp([math.log(share) - part for share, part in weighted if share])
        return Score(value, parts, coverage, truncated, num_prompt_tokens)
