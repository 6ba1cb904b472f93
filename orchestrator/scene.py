"""A row as one model sees it: the prompt that responses go on from, and what the scorers get."""

from dataclasses import dataclass
from typing import Any

from loomwork.clients.model import Model
from loomwork.orchestrator import hashing
from loomwork.orchestrator.prompts import PromptBuilder, RowPrompt
from loomwork.orchestrator.scheduler import Ticket
from loomwork.orchestrator.scorers import Case
from loomwork.orchestrator.settings.models import GeneratorSettings
from loomwork.orchestrator.steps import Stepper
from loomwork.orchestrator.text_steps import TextStepper
from loomwork.orchestrator.tree import Step


class Scene:
    """With no stepper, nothing can be generated in it."""

    def __init__(self, case: Case, prompt: RowPrompt, stepper: Stepper | None) -> None:
        self.case = case
        self.first_step = stepper.first_step() if stepper else Step(0, "", [])
        # Of the text, not the ids: a chat template that shows the date must not undo a journal.
        self.hash = hashing.row_digest(case.row)
        if prompt.untokenized is not None:  # its steps have no ids to go on from
            self.hash = hashing.digest(self.hash, "as text")
        self._stepper = stepper

    @property
    def stepper(self) -> Stepper:
        assert self._stepper
        return self._stepper


@dataclass(frozen=True)
class Writer:
    """A model in the role of generator or prompter. A job that only scores has no model."""

    settings: GeneratorSettings
    model: Model | None
    prompts: PromptBuilder

    async def open(self, row: Any, ticket: Ticket) -> Scene:
        prompt, stepper = await self.prompts.build(row), None
        if self.model:
            kind = Stepper if self.model.tokenizer else TextStepper
            stepper = kind(self.settings, self.model, ticket, prompt)
        return Scene(Case(prompt.text, row, ticket, prompt.messages), prompt, stepper)
