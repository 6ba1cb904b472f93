"""Scores a response by the negative log of its perplexity: its mean log-probability."""

import math
import sys
from collections.abc import Sequence
from typing import Self

from loomwork.clients.errors import JobError
from loomwork.clients.log import log
from loomwork.clients.model import Model
from loomwork.clients.requests import Likelihood, Prompt
from loomwork.clients.tasks import gather
from loomwork.orchestrator.access import resolve_chat
from loomwork.orchestrator.scheduler import Ticket
from loomwork.orchestrator.scorers import Case, Scorer, try_out
from loomwork.orchestrator.scorers.exchange import Exchanges, Fitted, Tokens
from loomwork.orchestrator.settings.exchange import PerplexitySettings
from loomwork.orchestrator.templates import Template
from loomwork.orchestrator.tree import Score

_WORST_PERPLEXITY = 1e6  # worse than a blind guess from any vocabulary
_MAX_EXPONENT = math.log(sys.float_info.max)


class PerplexityScorer:
    def __init__(self, settings: PerplexitySettings, model: Model, exchanges: Exchanges) -> None:
        self.settings = settings
        self.weight = settings.weight
        self._model = model
        self._exchanges = exchanges
        self._template = Template(settings.template) if settings.template else None
        # No tokens have no perplexity, and saying nothing must not win under either sign.
        self._empty_value = -math.log(_WORST_PERPLEXITY) if settings.weight >= 0 else 0.0
        self._queries: dict[int, Likelihood] = {}  # one object for each, which batches faster

    @classmethod
    async def create(cls, settings: PerplexitySettings, model: Model, ticket: Ticket) -> Self:
        exchanges = Exchanges(model, settings.kind)
        if model.task != "causal":
            raise JobError(f"{model.name} gives no perplexity: it does not continue a text")
        await model.check(Likelihood())
        if settings.template or not await resolve_chat(model, settings.chat, "scorer.chat"):
            settings = settings.model_copy(update={"chat": False})
        scorer = cls(settings, model, exchanges)
        await try_out(scorer.score, settings.columns, ticket, f"the perplexity of {model.name}")
        log.info("perplexity", model=model.name, chat_template=settings.chat)
        return scorer

    async def score(self, case: Case, responses: Sequence[str]) -> list[Score]:
        fitted = await self._write(case, responses)
        return await gather(self._score(case.ticket, tokens, is_cut) for tokens, is_cut in fitted)

    async def prompts_for(self, case: Case, response: str) -> list[Prompt]:
        return [tokens.ids for tokens, _ in await self._write(case, [response])]

    def split(self) -> Sequence[Scorer]:
        return [self]

    async def _write(self, case: Case, responses: Sequence[str]) -> Fitted:
        if self._template:
            return await self._exchanges.templated(self._template, case, responses)
        # Left open, it follows the generator: a continuation of plain text is not a reply.
        if self.settings.chat is True or (self.settings.chat and case.messages):
            return await self._exchanges.replies(case, responses)
        return await self._exchanges.continuations(case, responses)

    async def _score(self, ticket: Ticket, tokens: Tokens, truncated: bool) -> Score:
        value, num_prompt_tokens = self._empty_value, 0
        if (num_counted := len(tokens.ids) - tokens.start) > 0:
            query = self._queries.setdefault(tokens.start, Likelihood(tokens.start))
            [reading] = await ticket.read(self._model, [tokens.ids], query)
            value, num_prompt_tokens = reading.logprobs[0] / num_counted, reading.num_prompt_tokens
        parts = {"perplexity": math.exp(min(-value, _MAX_EXPONENT))}
        return Score(value, parts, {}, truncated, num_prompt_tokens)
