"""Writes a row's prompts as its search would, and bounds its tokens from them."""

from collections import Counter
from typing import Any, NamedTuple

from loomwork.clients.model import Model
from loomwork.clients.requests import Dialogue, Prompt
from loomwork.orchestrator.forecast.work import work_of
from loomwork.orchestrator.messages import transcript
from loomwork.orchestrator.models import Models
from loomwork.orchestrator.prompts import column_texts
from loomwork.orchestrator.scene import Scene
from loomwork.orchestrator.scheduler import Ticket
from loomwork.orchestrator.search import Searcher
from loomwork.orchestrator.settings.questions import JudgeSettings
from loomwork.orchestrator.spending import most_tokens
from loomwork.orchestrator.templates import Template

# They stand for what the models have yet to write.
RESPONSE, CANDIDATE = "{response}", "{candidate}"
_OTHER_TOKENIZER = 2  # its tokens, for each one that a text was written with


class Shown(NamedTuple):
    role: str
    model: str
    text: str


class Rehearsal:
    """Of one row. Raises RowError where the row would fail before its first request."""

    def __init__(self, searcher: Searcher, models: Models, ticket: Ticket, padding: int) -> None:
        """Each prompt counts as `padding` tokens longer."""
        self.shown: list[Shown] = []
        self.prompt_tokens: Counter[Model] = Counter()
        self.generated_tokens: Counter[Model] = Counter()
        self.size_tokens = 0  # of what its tree holds besides the responses
        self._searcher = searcher
        self._job = searcher.job
        self._models = models.by_role
        self._ticket = ticket
        self._padding = padding

    async def play(self, row: Any) -> None:
        job, work, response = self._job, work_of(self._job), RESPONSE
        scene = await self._searcher.first_writer.open(row, self._ticket)
        if job.prompter:
            count, length = job.search.candidates, job.prompter.max_tokens
            await self._count("prompter", _prompt_of(scene), count, count * length)
            scene = await self._searcher.generator.open(
                row | {"candidate": CANDIDATE}, self._ticket
            )
            self.prompt_tokens[self._models["generator"]] += count * length * _OTHER_TOKENIZER
        if job.search.strategy == "score":
            template = Template(job.search.response)
            response = template.fill(column_texts(template, row))
            self.size_tokens = most_tokens(scene.case.prompt + response) + self._padding
        else:
            counts = work.num_samples, work.num_generated, work.num_tokens_before
            self.size_tokens = await self._count("generator", _prompt_of(scene), *counts)
            response = scene.first_step.text + response
        for i, (scorer, settings) in enumerate(
            zip(self._searcher.jury.scorers, job.scorer, strict=True)
        ):
            count, length = work.num_scorings, 1
            if isinstance(settings, JudgeSettings) and settings.method == "votes":
                count, length = count * settings.votes, settings.vote_tokens
            for prompt in await scorer.prompts_for(scene.case, response):
                await self._count(f"scorer.{i}", prompt, count, count * length)

    async def _count(
        self, role: str, prompt: Prompt, times: int, num_generated: int, num_added: int = 0
    ) -> int:
        """Returns the prompt's tokens."""
        model, text = self._models[role], prompt
        if isinstance(text, Dialogue):
            text = text.whole.decode() or transcript(text.fields["messages"])
        elif not isinstance(text, str):
            assert model.tokenizer
            text = await model.tokenizer.decode(text)
        elif model.tokenizer:
            prompt = tuple(await model.tokenizer.encode(text, True))
        self.shown.append(Shown(role, model.name, text))
        num_tokens = most_tokens(prompt) + self._padding + num_added
        if role.startswith("scorer") and self._job.search.strategy != "score":
            length = self._length(self._job.generator.max_tokens, "generator", model)
            num_tokens += text.count(RESPONSE) * length
        if self._job.prompter and role != "prompter":
            length = self._length(self._job.prompter.max_tokens, "prompter", model)
            num_tokens += text.count(CANDIDATE) * length
        self.prompt_tokens[model] += times * min(num_tokens, model.context_tokens)
        self.generated_tokens[model] += num_generated
        return most_tokens(prompt) + self._padding

    def _length(self, max_tokens: int, writer: str, reader: Model) -> int:
        return max_tokens * (1 if self._models[writer] is reader else _OTHER_TOKENIZER)


def _prompt_of(scene: Scene) -> Prompt:
    prompt = scene.stepper.prompt
    if isinstance(prompt.untokenized, str):
        return prompt.untokenized + prompt.response_start
    return prompt.untokenized or prompt.token_ids
