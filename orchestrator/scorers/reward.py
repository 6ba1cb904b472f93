"""Scores a response by a reward model's scalar head, or by a classifier's log-odds of a label."""

from collections.abc import Sequence
from typing import Self

from loomwork.clients.class_head import Head, find_head
from loomwork.clients.errors import JobError, Refused
from loomwork.clients.log import log
from loomwork.clients.model import Model
from loomwork.clients.requests import ClassLogits, Prompt
from loomwork.clients.token_head import rates_tokens
from loomwork.orchestrator.access import resolve_chat
from loomwork.orchestrator.scheduler import Ticket
from loomwork.orchestrator.scorers import Case, Scorer, try_out
from loomwork.orchestrator.scorers.exchange import Exchanges, Fitted
from loomwork.orchestrator.scorers.labels import Label
from loomwork.orchestrator.settings.exchange import RewardSettings
from loomwork.orchestrator.templates import Template
from loomwork.orchestrator.tree import Score

_LOGITS = ClassLogits()


class RewardScorer:
    def __init__(
        self, settings: RewardSettings, model: Model, exchanges: Exchanges, head: Head
    ) -> None:
        self.settings = settings
        self.weight = settings.weight
        self._model = model
        self._exchanges = exchanges
        self._label = Label(settings.label, head, model.name)

    @classmethod
    async def create(cls, settings: RewardSettings, model: Model, ticket: Ticket) -> Self:
        exchanges = Exchanges(model, settings.kind)
        try:
            head = await find_head(model)
        except JobError as error:
            if await rates_tokens(model):
                raise JobError(
                    f'{model.name} rates tokens, not whole texts: set kind = "process_reward"'
                ) from error
            if isinstance(error, Refused):
                raise JobError(f"{model.name} is not served as a classifier: {error}") from error
            raise
        chat = not settings.template and await resolve_chat(model, settings.chat, "scorer.chat")
        scorer = cls(settings.model_copy(update={"chat": chat}), model, exchanges, head)
        await try_out(scorer.score, settings.columns, ticket, f"the reward model {model.name}")
        log.info("reward", model=model.name, chat_template=chat, output=scorer._label.index)
        return scorer

    async def score(self, case: Case, responses: Sequence[str]) -> list[Score]:
        fitted = await self._write(case, responses)
        # A server refuses a prompt of no tokens, as an empty response alone can be.
        prompts: list[Prompt] = [tokens.ids or "\n" for tokens, _ in fitted]
        readings = await case.ticket.read(self._model, prompts, _LOGITS)
        scores = []
        for reading, (_, is_cut) in zip(readings, fitted, strict=True):
            value = self._label.log_odds(reading.logprobs)
            scores.append(Score(value, {"reward": value}, {}, is_cut, reading.num_prompt_tokens))
        return scores

    async def prompts_for(self, case: Case, response: str) -> list[Prompt]:
        return [tokens.ids for tokens, _ in await self._write(case, [response])]

    def split(self) -> Sequence[Scorer]:
        return [self]

    async def _write(self, case: Case, responses: Sequence[str]) -> Fitted:
        if self.settings.chat:
            return await self._exchanges.conversations(case, responses)
        if self.settings.template:
            return await self._exchanges.templated(
                Template(self.settings.template), case, responses
            )
        return await self._exchanges.continuations(case, responses)
