"""Scores every step of a response in one pass of a process reward model."""

from collections.abc import Sequence
from typing import Self

from loomwork.clients.model import Model
from loomwork.clients.requests import Prompt
from loomwork.orchestrator.scheduler import Ticket
from loomwork.orchestrator.scorers import Case, Scorer
from loomwork.orchestrator.settings.process_reward import ProcessRewardSettings
from loomwork.orchestrator.tree import Score


class ProcessRewardScorer:
    settings: ProcessRewardSettings
    weight: float

    @classmethod
    async def create(cls, settings: ProcessRewardSettings, model: Model, ticket: Ticket) -> Self:
        raise NotImplementedError

    async def score(self, case: Case, responses: Sequence[str]) -> list[Score]:
        raise NotImplementedError

    async def prompts_for(self, case: Case, response: str) -> list[Prompt]:
        raise NotImplementedError

    def split(self) -> Sequence[Scorer]:
        return [self]
