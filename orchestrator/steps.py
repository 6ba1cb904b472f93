"""Grows one row's response a step at a time, as if it had been generated in one request.

A server sees each step as a new request. It cannot find a stop string that began in an earlier
step, and vLLM, given a prompt that ends inside a character, returns the prompt's text as well.
Nor does it know that stop strings and a schema are for the answer, and not for a thought.
"""

import math
from functools import cached_property

from msgspec import json
from msgspec.structs import replace

from loomwork.clients.errors import JobError, RowError
from loomwork.clients.model import Model
from loomwork.clients.requests import REPLACEMENT, Likelihood, Sample, Sampling
from loomwork.clients.stops import Stop
from loomwork.clients.tasks import gather
from loomwork.orchestrator.choices import sample_in_parts
from loomwork.orchestrator.decoder import Decoder
from loomwork.orchestrator.prompts import RowPrompt
from loomwork.orchestrator.scheduler import Ticket
from loomwork.orchestrator.settings.models import DEFAULT_TOP_K, GeneratorSettings
from loomwork.orchestrator.thinking import (
    find_answer_stop,
    find_thought,
    is_thinking,
    settled_finish,
)
from loomwork.orchestrator.tree import Finish, Node, Step


def sampling_for(settings: GeneratorSettings, n: int, max_tokens: int, min_tokens: int) -> Sampling:
    pair = settings.collaborate
    return Sampling(
        n,
        max_tokens,
        min(max(0, min_tokens), max_tokens),
        settings.temperature,
        DEFAULT_TOP_K if settings.top_k is None else settings.top_k,
        settings.top_p,
        settings.repetition_penalty,
        tuple(settings.stop),
        pair.trace_top_k if pair and pair.trace else 0,
        extra_body=json.encode(settings.extra_body).decode() if settings.extra_body else "",
    )


class Stepper:
    def __init__(
        self,
        settings: GeneratorSettings,
        model: Model,
        ticket: Ticket,
        prompt: RowPrompt,
        schema: str = "",
    ) -> None:
        self._schema = schema
        self.prompt = prompt
        self.usual_step_tokens = settings.usual_step_tokens
        # A full context ends a response, as max_tokens does.
        self.max_tokens = min(settings.max_tokens, model.context_tokens - prompt.num_tokens)
        if self.max_tokens < 1:
            raise RowError(
                f"the prompt has {prompt.num_tokens} tokens, which leaves no room in the "
                f"generator's context of {model.context_tokens}"
            )
        self.settings = settings
        self.model = model
        self.ticket = ticket

    def first_step(self) -> Step:
        start = self.prompt.response_start
        looks_unfinished = (self.prompt.text + start).endswith(REPLACEMENT)
        return Step(0, start, [], ends_mid_character=looks_unfinished)

    def sampling(self, parent: Node, n: int, to_end: bool) -> Sampling:
        settings, tokens_left = self.settings, self.max_tokens - parent.num_tokens
        num_tokens = tokens_left if to_end else min(settings.step_tokens, tokens_left)
        num_held = settings.min_tokens - parent.num_tokens
        sampling = sampling_for(settings, n, num_tokens, num_held)
        if settings.grammar and (parent.num_tokens or not to_end):
            raise JobError(f"with {settings.grammar}, generate a response whole: to_end=True")
        return self._guarded(parent, sampling, to_end)

    def _guarded(self, parent: Node, sampling: Sampling, to_end: bool) -> Sampling:
        """With the stop strings and the schema that hold at this place."""
        settings, stop, schema = self.settings, tuple(self.settings.stop), self._schema
        if (stop or schema) and is_thinking(parent.text, settings.thinking):
            stop, schema = tuple(settings.thinking[1:] if self.model.tokenizer else ()), ""
        if settings.step_delimiter and not to_end:
            stop += (settings.step_delimiter,)
        if parent.step.ends_mid_character:  # they would be found in the prompt
            stop = ()
        if (stop, schema) == (sampling.stop, sampling.schema):
            return sampling
        return replace(sampling, stop=stop, schema=schema)

    async def perplexity(self, text: str) -> tuple[float | None, int]:
        """Of a text by itself, where that can be had, and the number of tokens that were read."""
        tokenizer = self.model.tokenizer
        if not tokenizer or self.model.abilities.dialect != "vllm":
            return None, 0
        token_ids = tuple(await tokenizer.encode(await tokenizer.escape(text), True))
        if not 1 < len(token_ids) < self.model.context_tokens:
            return None, 0
        [reading] = await self.ticket.read(self.model, [token_ids], Likelihood())
        return math.exp(-reading.logprobs[0] / (len(token_ids) - 1)), len(token_ids)

    async def sample(self, parent: Node, sampling: Sampling) -> list[Step]:
        samples, before = await self._request(parent, sampling), parent.text
        steps = (self._to_step(parent, before, sample, sampling) for sample in samples)
        if parent.step.ends_mid_character or sampling.stop:
            return await gather(steps)
        return [await step for step in steps]  # these seldom wait, so tasks would only cost time

    async def _request(self, parent: Node, sampling: Sampling) -> list[Sample]:
        prefix = (*self.prompt.token_ids, *parent.token_ids)
        if sampling.n <= self.model.abilities.max_choices:
            return await self.ticket.sample(self.model, prefix, sampling)
        return await sample_in_parts(self.ticket, self.model, prefix, sampling)

    async def _to_step(self, parent: Node, before: str, sample: Sample, asked: Sampling) -> Step:
        """Where the server has stopped too soon, it is asked to go on."""
        step, is_paused = await self._read(parent, before, sample, asked)
        while is_paused and not step.finish and (num_left := asked.max_tokens - step.num_tokens):
            paused = Node(0, b"", parent, step, num_tokens=parent.num_tokens + step.num_tokens)
            num_held = max(0, asked.min_tokens - step.num_tokens)
            sampling = replace(asked, n=1, max_tokens=num_left, min_tokens=num_held)
            sampling = self._guarded(
                paused, sampling, self.settings.step_delimiter not in asked.stop
            )
            [sample] = await self._request(paused, sampling)
            rest, is_paused = await self._read(paused, paused.text, sample, sampling)
            step = step.then(rest)
        return step

    async def _read(
        self, parent: Node, before: str, sample: Sample, sampling: Sampling
    ) -> tuple[Step, bool]:
        """The step, and whether a stop string has ended it before the answer."""
        delimiter, is_paused = self.settings.step_delimiter, False
        if delimiter and delimiter in sampling.stop and delimiter in sample.text:
            sample = await self._decoder.cut(parent, len(before), sample, after=delimiter)
        elif sample.finish == "stop" and self._is_premature(before + sample.text, len(before)):
            sample, is_paused = await self._decoder.cut(parent, len(before), sample), True
        return await self._settled(parent, before, sample, sampling), is_paused

    def _is_premature(self, text: str, num_old_chars: int) -> bool:
        has_thought = find_thought(text, self.settings.thinking) is not None
        return has_thought and not self._find_stop(text, num_old_chars)

    def _find_stop(self, text: str, num_old_chars: int) -> Stop | None:
        return find_answer_stop(text, self.settings.stop, num_old_chars, self.settings.thinking)

    async def _settled(self, parent: Node, before: str, sample: Sample, sampling: Sampling) -> Step:
        token_ids = sample.token_ids
        assert sample.finish != "refused"
        finish: Finish | None = sample.finish
        if finish == "length" and self._can_go_on(parent, sample, sampling):
            finish = None
        if parent.step.ends_mid_character or sample.ends_mid_character:
            text = await self._decoder.decode(
                parent, token_ids[:-1] if finish == "eos" else token_ids
            )
        else:
            text = before + sample.text

        num_held = sampling.min_tokens
        found = self._find_stop(text, len(before)) if num_held < len(token_ids) else None
        is_servers = found and sample.finish == "stop" and found.end == len(text)
        if found and num_held and not is_servers:
            found = self._find_stop(
                text, len(await self._decoder.decode(parent, token_ids[:num_held]))
            )
        if found:
            if not is_servers:
                token_ids = await self._decoder.trim(parent, token_ids, found.end)
            text, finish = text[: found.start], "stop"

        finish = settled_finish(finish, text, self.settings.thinking)
        keep = len(before)
        while not text.startswith(before[:keep]):
            keep -= 1
        size, is_split = len(token_ids), sample.ends_mid_character
        logprob = sum(sample.logprobs[:size]) if sample.logprobs else None
        of_pair = sample.routing[:size], sample.trace[:size], sample.pieces[:size]
        return Step(keep, text[keep:], token_ids, logprob, finish, is_split, 0, *of_pair)

    def _can_go_on(self, parent: Node, sample: Sample, sampling: Sampling) -> bool:
        """A grammar cannot, where a server has capped a request."""
        has_grammar = sampling.schema or (self.settings.grammar and not self._schema)
        return parent.num_tokens + sample.size < self.max_tokens and not has_grammar

    @cached_property
    def _decoder(self) -> Decoder:
        assert self.model.tokenizer
        return Decoder(self.model.tokenizer, self.prompt)
