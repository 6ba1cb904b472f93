"""Grows a response as text, for a server that has no tokenizer."""

import math

from loomwork.clients.errors import RowError
from loomwork.clients.requests import REPLACEMENT, Sample, Sampling
from loomwork.clients.stops import find_stop
from loomwork.orchestrator.choices import sample_in_parts
from loomwork.orchestrator.steps import Stepper
from loomwork.orchestrator.tree import Finish, Node, Step

_MAX_REFUSALS = 4


class TextStepper(Stepper):
    def first_step(self) -> Step:
        return Step(0, self.prompt.response_start, [])

    async def sample(self, parent: Node, sampling: Sampling) -> list[Step]:
        """What the model refuses to write is left out, so there may be fewer than were asked."""
        prompt, before = self.prompt.untokenized, parent.text
        assert prompt is not None
        sent = prompt + before if isinstance(prompt, str) else prompt
        # A search that asks for few at a time would otherwise lose its row to a chance refusal.
        has_answered = parent.parent or parent.children
        for _ in range(math.ceil(_MAX_REFUSALS / sampling.n) if has_answered else 1):
            samples = await sample_in_parts(self.ticket, self.model, sent, sampling)
            if samples := [sample for sample in samples if sample.finish != "refused"]:
                break
        else:
            raise RowError(f"{self.model.name} refused to answer, or a content filter stopped it")
        if not isinstance(prompt, str):  # a model that reasons may spend every token unseen
            samples = [sample for sample in samples if sample.text or sample.finish != "length"]
        if not samples:
            raise RowError(f"{self.model.name} had not begun its answer at generator.max_tokens")
        return [self._step(parent, before, sample) for sample in samples]

    def _step(self, parent: Node, before: str, sample: Sample) -> Step:
        assert sample.finish != "refused"
        finish: Finish | None = sample.finish
        text = whole = before + sample.text
        if finish == "length":
            # Half a character cannot be sent back as text, so the next step writes it anew.
            text = before + sample.text.rstrip(REPLACEMENT)
            can_go_on = isinstance(self.prompt.untokenized, str)
            if can_go_on and parent.num_tokens + sample.num_tokens < self.max_tokens:
                finish = None
        end = len(text)
        if found := find_stop(text, self.settings.stop, len(before)):
            text, end, finish = text[: found.start], found.end, "stop"
        # Without ids, there is no telling which tokens were cut off.
        logprob = sum(sample.logprobs) if sample.logprobs and end == len(whole) else None
        keep = min(len(before), len(text))
        return Step(keep, text[keep:], [], logprob, finish, num_text_tokens=sample.num_tokens)
