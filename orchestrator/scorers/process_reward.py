"""Scores every step of a response in one pass of a process reward model."""

from collections.abc import Callable, Sequence
from operator import itemgetter
from statistics import fmean
from typing import Self

from loomwork.clients.log import log
from loomwork.clients.model import Model
from loomwork.clients.requests import Prompt, Reading
from loomwork.clients.tasks import gather
from loomwork.clients.token_logits import TokenLogits
from loomwork.orchestrator.logspace import logsumexp
from loomwork.orchestrator.scheduler import Ticket
from loomwork.orchestrator.scorers import Case, Scorer, try_out
from loomwork.orchestrator.scorers.cutting import Draft, cut_to_fit
from loomwork.orchestrator.scorers.exchange import max_tokens_of
from loomwork.orchestrator.scorers.step_conventions import Conventions, find_conventions
from loomwork.orchestrator.scorers.step_formats import Marked
from loomwork.orchestrator.scorers.step_texts import StepText, split_steps
from loomwork.orchestrator.settings.process_reward import ProcessRewardSettings
from loomwork.orchestrator.tree import Score

_COMBINE: dict[str, Callable[[list[float]], float]] = {
    "min": min,
    "last": itemgetter(-1),
    "mean": fmean,
    "product": lambda log_odds: -sum(logsumexp([0, -each]) for each in log_odds),
}

type _Written = tuple[Marked, list[StepText]]


class ProcessRewardScorer:
    def __init__(self, settings: ProcessRewardSettings, model: Model, found: Conventions) -> None:
        # The other conventions follow from the model, and are found again when a run resumes.
        self.settings = settings.model_copy(update={"chat": found.chat})
        self.weight = settings.weight
        self._model = model
        self._found = found
        self._query = TokenLogits(found.separator_id, found.num_outputs)

    @classmethod
    async def create(cls, settings: ProcessRewardSettings, model: Model, ticket: Ticket) -> Self:
        found = await find_conventions(settings, model)
        scorer = cls(settings, model, found)
        subject = f"the process reward model {model.name}"
        await try_out(scorer.score, settings.columns, ticket, subject)
        log.info(
            "process reward",
            model=model.name,
            chat_template=found.chat,
            delimiter=found.delimiter,
            separator=found.separator,
            output=found.label.index,
        )
        return scorer

    async def score(self, case: Case, responses: Sequence[str]) -> list[Score]:
        fitted = await gather(self._fit(case, response) for response in responses)
        prompts: list[Prompt] = [marked.ids for (marked, _), _ in fitted]
        readings = await case.ticket.read(self._model, prompts, self._query)
        return [self._to_score(r, *each) for r, each in zip(readings, fitted, strict=True)]

    async def prompts_for(self, case: Case, response: str) -> list[Prompt]:
        (marked, _), _ = await self._fit(case, response)
        return [marked.ids]

    def split(self) -> Sequence[Scorer]:
        return [self]

    async def _fit(self, case: Case, response: str) -> tuple[_Written, bool]:
        async def write(prompt: str, rest: str) -> Draft[_Written]:
            steps = split_steps(response, self._found.delimiter, len(response) - len(rest))
            texts = [self._shown(step.text) for step in steps]
            marked = await self._found.format.write(case, prompt, texts)
            return Draft((marked, steps), len(marked.ids), len(prompt) + len(rest))

        prompt = self._found.format.prompt_of(case)
        return await cut_to_fit(write, prompt, response, max_tokens_of(self._model))

    def _shown(self, step: str) -> str:
        if not self.settings.strip:
            return step
        if self._found.delimiter == self._found.separator:  # or the model would read it twice
            step = step.rstrip().removesuffix(self._found.delimiter.rstrip())
        return step.strip()

    def _to_score(self, reading: Reading, written: _Written, is_cut: bool) -> Score:
        (marked, steps), width = written, self._query.num_outputs
        rows = (reading.logprobs[mark * width : (mark + 1) * width] for mark in marked.marks)
        values = list(map(self._found.label.log_odds, rows))
        rated = tuple((s.end, value) for s, value in zip(steps, values, strict=True) if s.is_whole)
        # The end of a step is not that step, and counts only if nothing else was read.
        value = _COMBINE[self.settings.combine]([each for _, each in rated] or values)
        parts = {"process_reward": value}
        return Score(value, parts, {}, is_cut, reading.num_prompt_tokens, steps=rated)
