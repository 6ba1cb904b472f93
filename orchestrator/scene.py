"""A row as one model sees it: the prompt that responses go on from, and what the scorers get."""

from dataclasses import dataclass
from typing import Any

from loomwork.clients.model import Model
from loomwork.orchestrator import hashing
from loomwork.orchestrator.prompts import PromptBuilder, RowPrompt
from loomwork.orchestrator.scheduler import Ticket
from loomwork.orchestrator.schemas import Schema, schema_for
from loomwork.orchestrator.scorers import Case
from loomwork.orchestrator.settings.models import GeneratorSettings
from loomwork.orchestrator.steps import Stepper
from loomwork.orchestrator.text_steps import TextStepper
from loomwork.orchestrator.thinking import Tags, is_thinking, latest_part
from loomwork.orchestrator.tools import fault_in_calls
from loomwork.orchestrator.tree import Step


class Scene:
    """With no stepper, nothing can be generated in it."""

    def __init__(
        self,
        case: Case,
        prompt: RowPrompt,
        stepper: Stepper | None,
        tags: Tags = (),
        schema: Schema | None = None,
    ) -> None:
        self.case = case
        self.tags = tags
        self._schema = schema
        self._tools = prompt.tools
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

    def fault_in(self, response: str) -> str | None:
        """Why a response that goes no further is of no use, whatever the scorers say."""
        if is_thinking(response, self.tags):
            return "unclosed thought"
        answer = latest_part(response, self.tags)
        if self._schema and (fault := self._schema.fault_in(answer)):
            return f"json_schema: {fault}"
        if self._tools and (fault := fault_in_calls(answer, self._tools)):
            return f"tools: {fault}"
        return None


@dataclass(frozen=True)
class Writer:
    """A model in the role of generator or prompter. A job that only scores has no model."""

    settings: GeneratorSettings
    model: Model | None
    prompts: PromptBuilder

    async def open(self, row: Any, ticket: Ticket) -> Scene:
        prompt, stepper = await self.prompts.build(row), None
        settings, schema = self.settings, schema_for(self.settings.json_schema, row)
        if self.model:
            kind = Stepper if self.model.tokenizer else TextStepper
            stepper = kind(settings, self.model, ticket, prompt, schema.text if schema else "")
        case = Case(prompt.text, row, ticket, prompt.messages)
        return Scene(case, prompt, stepper, settings.thinking, schema)
