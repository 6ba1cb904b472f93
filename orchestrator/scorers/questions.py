"""Scores a response by a judge's log-odds of answering yes to each question."""

from collections.abc import Sequence
from statistics import fmean
from typing import Self

from loomwork.clients.errors import JobError
from loomwork.clients.log import log
from loomwork.clients.model import Model
from loomwork.orchestrator.access import resolve_chat
from loomwork.orchestrator.scheduler import Ticket
from loomwork.orchestrator.scorers import Case, try_out
from loomwork.orchestrator.scorers.judge_prompt import JudgePrompts
from loomwork.orchestrator.scorers.judges import Judge, Verdict, choose_method, create_judge
from loomwork.orchestrator.settings.questions import QuestionsSettings
from loomwork.orchestrator.tree import Score

# Coverage is the share of yes and no in a judge's first token. A willing judge's is near 1.
_DOUBTFUL_COVERAGE = 0.5


class QuestionScorer:
    def __init__(
        self, settings: QuestionsSettings, model: Model, prompts: JudgePrompts, judge: Judge
    ) -> None:
        self.settings = settings
        self.weight = settings.weight
        self._model = model
        self._prompts = prompts
        self._judge = judge

    @classmethod
    async def create(cls, settings: QuestionsSettings, model: Model, ticket: Ticket) -> Self:
        """Learn the judge's framing and how to read it, and refuse it if it does not answer."""
        chat = await resolve_chat(model, settings.chat, "scorer.chat")
        if chat and settings.answer_suffix and not model.tokenizer:
            raise JobError(f"scorer.answer_suffix cannot be sent to the chat API of {model.name}")
        method = choose_method(settings, model, chat)
        settings = settings.model_copy(update={"chat": chat, "method": method})
        frame = await model.tokenizer.chat_frame() if chat and model.tokenizer else None
        prompts = JudgePrompts(model, settings, frame)
        scorer = cls(settings, model, prompts, await create_judge(settings, model))
        await scorer._check_coverage(ticket)
        return scorer

    async def score(self, case: Case, responses: Sequence[str]) -> list[Score]:
        prompts, cuts = await self._prompts.write(case, responses)
        verdicts = await self._judge.ask(case.ticket, prompts)
        n = len(self.settings.questions)
        return [self._to_score(verdicts[i * n : (i + 1) * n], cut) for i, cut in enumerate(cuts)]

    def _to_score(self, verdicts: Sequence[Verdict], truncated: bool) -> Score:
        parts, coverage, num_prompt_tokens = {}, {}, 0
        for question, verdict in zip(self.settings.questions, verdicts, strict=True):
            parts[question], coverage[question], num_tokens = verdict
            num_prompt_tokens += num_tokens
        return Score(fmean(parts.values()), parts, coverage, truncated, num_prompt_tokens)

    async def _check_coverage(self, ticket: Ticket) -> None:
        subject = f"the judge {self._model.name}"
        scores = await try_out(self.score, self.settings.columns, ticket, subject)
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
        log.info(
            "judge",
            model=self._model.name,
            chat_template=self.settings.chat,
            coverage=round(coverage, 2),
            dialect=self._model.abilities.dialect,
            method=self.settings.method,
        )
        if coverage < _DOUBTFUL_COVERAGE:
            log.warning(f"most of the judge's answers are neither yes nor no. {await self._cure()}")

    async def _cure(self) -> str:
        if not self.settings.chat and await resolve_chat(self._model, "auto", "scorer.chat"):
            return "It has a chat template that is not in use: set scorer.chat = true"
        if self.settings.chat and not self._model.tokenizer:
            return (
                "Ask a question that yes or no answers, and end scorer.template with a request for "
                'just that. A model that reasons first needs scorer.method = "votes" and room in '
                "scorer.vote_tokens"
            )
        return (
            "Ask a question that yes or no answers, end scorer.template with a request for just "
            'that, or start the answer for it with scorer.answer_suffix (such as "\\nAnswer:", or '
            "the closed thinking block of a reasoning model). Or choose a stronger scorer.model"
        )
