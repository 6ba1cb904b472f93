"""The likeliest next tokens of a response, each as a step."""

from collections.abc import Sequence
from functools import cached_property

from loomwork.clients.errors import JobError
from loomwork.clients.log import log
from loomwork.clients.model import Model
from loomwork.clients.requests import REPLACEMENT, Reading, TopTokens
from loomwork.clients.tasks import gather
from loomwork.orchestrator.settings.enumeration import LIST_SIZES
from loomwork.orchestrator.settings.models import GeneratorSettings
from loomwork.orchestrator.steps import Stepper
from loomwork.orchestrator.thinking import find_answer_stop
from loomwork.orchestrator.tree import Finish, Node, Step
from loomwork.orchestrator.vocabulary import Run, Vocabulary


class NextTokens:
    """One for a run."""

    def __init__(self, settings: GeneratorSettings, model: Model) -> None:
        self.max_count = LIST_SIZES[0]  # `prepare` finds whether the servers allow more
        self._settings = settings
        self._model = model
        self._is_prepared = False

    async def prepare(self) -> None:
        """Raises JobError if the model's servers cannot list them. `after` calls it if need be."""
        if self._is_prepared:
            return
        if (dialect := self._model.abilities.dialect) != "vllm":
            raise JobError(
                f"enumerate needs vLLM or the local process, but the server of "
                f"{self._model.name} speaks the {dialect} dialect"
            )
        if self._settings.min_tokens:
            raise JobError(
                "enumerate lists what the model itself would write, so generator.min_tokens "
                "cannot hold back its end. Leave it out"
            )
        await gather([self._find_max_count(), self._vocabulary.prepare()])
        self._is_prepared = True

    async def after(
        self, stepper: Stepper, parents: Sequence[Node], count: int
    ) -> list[list[Step]]:
        await self.prepare()
        if not 1 <= count <= self.max_count:
            raise JobError(f"{self._model.name} lists 1 to {self.max_count} tokens, not {count}")
        prompts = [(*stepper.prompt.token_ids, *parent.token_ids) for parent in parents]
        readings = await stepper.ticket.read(self._model, prompts, TopTokens(count))
        runs: set[Run] = set()
        for parent, reading in zip(parents, readings, strict=True):
            runs.update(zip(reading.token_ids))
            if unfinished := _unfinished(parent)[1]:
                runs.update([(*unfinished, token_id) for token_id in reading.token_ids])
        await self._vocabulary.learn(runs)
        return [
            self._to_steps(parent, reading, stepper.max_tokens)
            for parent, reading in zip(parents, readings, strict=True)
        ]

    @cached_property
    def _vocabulary(self) -> Vocabulary:
        return Vocabulary(self._model)

    async def _find_max_count(self) -> None:
        for count in reversed(LIST_SIZES):
            try:
                await self._model.check(TopTokens(count))
                break
            except JobError:
                if count == LIST_SIZES[0]:
                    raise
        self.max_count = count
        log.info("next tokens", listed_at_most=count)

    def _to_steps(self, parent: Node, reading: Reading, max_tokens: int) -> list[Step]:
        texts, eos_ids = self._vocabulary.texts, self._vocabulary.eos_ids
        anchor, unfinished = _unfinished(parent)
        settled = anchor.text
        num_old_chars = parent.step.keep + len(parent.step.text)
        stops = self._settings.stop
        unless_stopped: Finish | None = "length" if parent.num_tokens + 1 >= max_tokens else None
        steps = []
        for token_id, logprob in zip(reading.token_ids, reading.logprobs, strict=True):
            logprob = min(logprob, 0.0)  # rounding must not make a child likelier than its parent
            if token_id in eos_ids:
                steps.append(Step(num_old_chars, "", [token_id], logprob, "eos"))
                continue
            added = texts[*unfinished, token_id]
            text, finish = settled + added.rstrip(REPLACEMENT), unless_stopped
            if found := find_answer_stop(text, stops, num_old_chars, self._settings.thinking):
                text, finish = text[: found.start], "stop"
            keep = min(len(settled), len(text))
            steps.append(
                Step(keep, text[keep:], [token_id], logprob, finish, added.endswith(REPLACEMENT))
            )
        return steps


def _unfinished(node: Node) -> tuple[Node, Run]:
    """The last node on the way to this one that ends with a character, and the tokens since."""
    token_ids: Run = ()
    while node.step.ends_mid_character and node.parent:
        node, token_ids = node.parent, (*node.step.token_ids, *token_ids)
    return node, token_ids
