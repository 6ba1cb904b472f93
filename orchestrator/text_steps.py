"""Grows a response as text, for a server that has no tokenizer."""

import math

from msgspec.structs import replace

from loomwork.clients.errors import RowError
from loomwork.clients.requests import REPLACEMENT, Sample, Sampling
from loomwork.orchestrator.choices import sample_in_parts
from loomwork.orchestrator.steps import Stepper
from loomwork.orchestrator.thinking import is_thinking, settled_finish, with_opener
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
        samples = list(map(self._with_thought, samples))
        # Here a stop inside a thought cannot be undone, so they are looked for afterwards instead.
        stopped = (before + sample.text for sample in samples if sample.finish == "stop")
        if sampling.stop and any(is_thinking(text, self.settings.thinking) for text in stopped):
            return await self.sample(parent, replace(sampling, stop=()))
        if not isinstance(prompt, str):  # a model that reasons may spend every token unseen
            samples = [sample for sample in samples if sample.text or sample.finish != "length"]
        if not samples:
            raise RowError(f"{self.model.name} had not begun its answer at generator.max_tokens")
        return [self._step(parent, before, sample, sampling) for sample in samples]

    def _with_thought(self, sample: Sample) -> Sample:
        """As a model writes it. With no answer after it, it is taken to be unclosed."""
        if isinstance(self.prompt.untokenized, str):
            return sample
        if not (sample.thinking and self.settings.thinking):
            return replace(sample, text=with_opener(sample.text, self.settings.thinking))
        opener, closer = self.settings.thinking
        ending = f"\n{closer}\n\n{sample.text.lstrip()}" if sample.text else ""
        return replace(sample, text=f"{opener}\n{sample.thinking.strip()}{ending}")

    def _step(self, parent: Node, before: str, sample: Sample, sampling: Sampling) -> Step:
        assert sample.finish != "refused"
        finish: Finish | None = sample.finish
        text = whole = before + sample.text
        if finish == "length":
            # Half a character cannot be sent back as text, so the next step writes it anew.
            text = before + sample.text.rstrip(REPLACEMENT)
            is_text = isinstance(self.prompt.untokenized, str)
            if is_text and self._can_go_on(parent, sample, sampling):
                finish = None
        end = len(text)
        if found := self._find_stop(text, len(before)):
            text, end, finish = text[: found.start], found.end, "stop"
        finish = settled_finish(finish, text, self.settings.thinking)
        # Without ids, there is no telling which tokens were cut off.
        logprob = sum(sample.logprobs) if sample.logprobs and end == len(whole) else None
        keep = min(len(before), len(text))
        return Step(keep, text[keep:], [], logprob, finish, num_text_tokens=sample.num_tokens)
