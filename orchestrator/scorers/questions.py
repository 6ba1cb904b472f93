"""Scores a response by a judge's log-odds of answering yes to each question."""

import math
from collections.abc import Sequence
from statistics import fmean
from typing import Self

from loomwork.clients.errors import JobError, RowError
from loomwork.clients.log import log
from loomwork.clients.model import Model
from loomwork.clients.requests import Prompt, Reading, Readout
from loomwork.clients.tokenizer import ChatFrame
from loomwork.clients.wire import MAX_NAMED_TOKENS
from loomwork.orchestrator.access import resolve_chat
from loomwork.orchestrator.logspace import logsumexp
from loomwork.orchestrator.scheduler import Ticket
from loomwork.orchestrator.scorers import Case
from loomwork.orchestrator.scorers.judge_prompt import JudgePrompts
from loomwork.orchestrator.settings.questions import QuestionsSettings
from loomwork.orchestrator.tree import Score

# Coverage is the share of yes and no in a judge's first token. A willing judge's is near 1.
_DOUBTFUL_COVERAGE = 0.5
_TRIAL_PROMPT = "Write about a morning."
_TRIAL_RESPONSES = (
    "Ana opened the shutters and laughed to see the sun.",
    "It rained, the bus never came, and he lost his job.",
)


class QuestionScorer:
    def __init__(
        self,
        settings: QuestionsSettings,
        model: Model,
        frame: ChatFrame | None,
        yes_ids: list[int],
        no_ids: list[int],
    ) -> None:
        self.settings = settings.model_copy(update={"chat": frame is not None})
        self.weight = settings.weight
        self._model = model
        self._prompts = JudgePrompts(
            model, settings.template, frame, settings.answer_suffix, settings.questions
        )
        self._readout = Readout((*yes_ids, *no_ids), self._prompts.add_special_tokens)
        self._num_yes_ids = len(yes_ids)
        self._alpha = -math.inf if settings.alpha is None else settings.alpha

    @classmethod
    async def create(cls, settings: QuestionsSettings, model: Model, ticket: Ticket) -> Self:
        """Learn the judge's framing and answer tokens, and refuse it if it does not answer."""
        frame = await resolve_chat(model, settings.chat, "scorer.chat")
        yes_ids = await _answer_ids(model, settings.yes)
        no_ids = await _answer_ids(model, settings.no)
        if set(yes_ids) & set(no_ids):
            raise JobError("scorer.yes and scorer.no have a word in common")
        if len(yes_ids) + len(no_ids) > MAX_NAMED_TOKENS:
            raise JobError(f"scorer.yes and scorer.no come to more than {MAX_NAMED_TOKENS} tokens")
        scorer = cls(settings, model, frame, yes_ids, no_ids)
        await model.check(scorer._readout)
        await scorer._check_coverage(ticket)
        return scorer

    async def score(self, case: Case, responses: Sequence[str]) -> list[Score]:
        prompts: list[Prompt] = []
        cuts = []
        for response in responses:
            written, is_cut = await self._prompts.write(case, response)
            prompts += written
            cuts.append(is_cut)
        readings = await case.ticket.read(self._model, prompts, self._readout)
        n = len(self.settings.questions)
        return [self._to_score(readings[i * n : (i + 1) * n], cut) for i, cut in enumerate(cuts)]

    def _to_score(self, readings: Sequence[Reading], truncated: bool) -> Score:
        parts, coverage = {}, {}
        for question, reading in zip(self.settings.questions, readings, strict=True):
            yes = reading.logprobs[: self._num_yes_ids]
            no = reading.logprobs[self._num_yes_ids :]
            parts[question] = logsumexp([*yes, self._alpha]) - logsumexp([*no, self._alpha])
            coverage[question] = sum(map(math.exp, reading.logprobs))
        num_prompt_tokens = sum(reading.num_prompt_tokens for reading in readings)
        return Score(fmean(parts.values()), parts, coverage, truncated, num_prompt_tokens)

    async def _check_coverage(self, ticket: Ticket) -> None:
        case = Case(_TRIAL_PROMPT, dict.fromkeys(self._prompts.template.names, "..."), ticket)
        try:
            scores = await self.score(case, _TRIAL_RESPONSES)
        except RowError as error:
            raise JobError(f"the judge {self._model.name} cannot be used: {error}") from error
        coverage, question = min(
            (fmean(score.coverage[question] for score in scores), question)
            for question in self.settings.questions
        )
        if coverage < self.settings.min_coverage:
            raise JobError(
                f"the judge {self._model.name} begins only {coverage:.1%} of its answers to "
                f"{question!r} with {self.settings.yes[0]} or {self.settings.no[0]}, so its scores "
                f"would be noise. {await self._cure()}"
            )
        chat = self.settings.chat
        log.info("judge", model=self._model.name, chat_template=chat, coverage=round(coverage, 2))
        if coverage < _DOUBTFUL_COVERAGE:
            log.warning(f"most of the judge's answers are neither yes nor no. {await self._cure()}")

    async def _cure(self) -> str:
        if not self.settings.chat and await self._model.tokenizer.chat_frame():
            return "It has a chat template that is not in use: set scorer.chat = true"
        return (
            "Ask a question that yes or no answers, end scorer.template with a request for just "
            'that, or start the answer for it with scorer.answer_suffix (such as "\\nAnswer:", or '
            "the closed thinking block of a reasoning model). Or choose a stronger scorer.model"
        )


async def _answer_ids(model: Model, words: list[str]) -> list[int]:
    token_ids: set[int] = set()
    for word in words:
        if not (found := await model.tokenizer.word_ids(word)):
            raise JobError(f"the answer {word!r} is not one token of {model.name}; choose another")
        token_ids |= found
    return sorted(token_ids)
