"""Scores a response by the log-odds of a parent question, updated by the answers to others."""

from collections.abc import Sequence
from typing import Self

from loomwork.clients.model import Model
from loomwork.clients.requests import Prompt
from loomwork.orchestrator.logspace import logsumexp
from loomwork.orchestrator.scheduler import Ticket
from loomwork.orchestrator.scorers import Case, Scorer
from loomwork.orchestrator.scorers.judges import Verdict
from loomwork.orchestrator.scorers.panel import EVERY_CRITERION, Panel, create_panel
from loomwork.orchestrator.settings.bayesian import BayesianSettings
from loomwork.orchestrator.tree import Score


class BayesianScorer:
    def __init__(self, settings: BayesianSettings, panel: Panel) -> None:
        self.settings = settings
        self.weight = settings.weight
        self._panel = panel
        self._criteria = settings.criteria

    @classmethod
    async def create(cls, settings: BayesianSettings, model: Model, ticket: Ticket) -> Self:
        panel, settings = await create_panel(settings, model, ticket)
        return cls(settings, panel)

    async def score(self, case: Case, responses: Sequence[str]) -> list[Score]:
        return [self._to_score(*answer) for answer in await self._panel.ask(case, responses)]

    async def prompts_for(self, case: Case, response: str) -> list[Prompt]:
        prompts, _ = await self._panel.prompts.write(case, [response], EVERY_CRITERION)
        return prompts

    def split(self) -> Sequence[Scorer]:
        return [self]

    def _to_score(self, verdicts: Sequence[Verdict], truncated: bool) -> Score:
        """The verdicts are in the order of `BayesianSettings.asked`."""
        prior, *others = verdicts
        value, parent = prior.log_odds, self.settings.parent
        parts, coverage = {parent: value}, {parent: prior.coverage}
        for i, criterion in enumerate(self._criteria):
            three = others[3 * i : 3 * i + 3]
            alone, after_yes, after_no = (verdict.log_odds for verdict in three)
            evidence = _log_agreement(alone, after_yes) - _log_agreement(alone, after_no)
            parts[criterion.name] = evidence
            coverage[criterion.name] = min(verdict.coverage for verdict in three)
            value += criterion.weight * evidence
        num_prompt_tokens = sum(verdict.num_prompt_tokens for verdict in verdicts)
        return Score(value, parts, coverage, truncated, num_prompt_tokens)


def _log_agreement(x: float, y: float) -> float:
    """ln(pq + (1 - p)(1 - q)) from the log-odds of p and q, which may round to 0 or 1."""
    return logsumexp([x + y, 0]) - logsumexp([x, 0]) - logsumexp([y, 0])
