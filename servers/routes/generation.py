"""What completions and chat completions share: their sequences, and replies whole or in chunks."""

import itertools
import random
import time
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from loomwork.clients import wire
from loomwork.clients.errors import RequestRejected
from loomwork.servers.engine.core import Engine
from loomwork.servers.engine.grammar import Grammar, Guide, compile_schema
from loomwork.servers.engine.sequence import Pick, Sequence, Snapshot
from loomwork.servers.engine.text import TextStream

_NOTHING = Snapshot("", 0, None)


@dataclass(frozen=True)
class Piece:
    """What a choice has gained since its last chunk, or all of it."""

    index: int
    sequence: Sequence
    text: str
    picks: list[Pick]
    finish_reason: wire.FinishReason | None
    is_first: bool


class Generation:
    def __init__(
        self,
        request: wire.SamplingRequest,
        sequences: list[Sequence],
        to_choice: Callable[[Piece], object],
        kind: str,
        opens_empty: bool = False,
    ) -> None:
        self._opens_empty = opens_empty
        self.sequences = sequences
        self._request = request
        self._to_choice = to_choice
        self._header = f"cmpl-{uuid.uuid4().hex}", int(time.time()), kind
        self._indexes = {sequence: index for index, sequence in enumerate(sequences)}
        self._sent: dict[Sequence, Snapshot] = {}

    def whole(self) -> wire.Reply[object]:
        choices = [self._choice(sequence, sequence.snapshot()) for sequence in self.sequences]
        return self._reply(choices, self._usage())

    def first_chunks(self) -> list[wire.Reply[object]]:
        return self.chunks(dict.fromkeys(self.sequences, _NOTHING)) if self._opens_empty else []

    def chunks(self, news: dict[Sequence, Snapshot]) -> list[wire.Reply[object]]:
        return [self._reply([self._choice(*each)]) for each in news.items()]

    def last_chunks(self) -> list[wire.Reply[object]]:
        options = self._request.stream_options
        return [self._reply([], self._usage())] if options and options.include_usage else []

    def _choice(self, sequence: Sequence, now: Snapshot) -> object:
        is_first = sequence not in self._sent
        before, self._sent[sequence] = self._sent.get(sequence, _NOTHING), now
        text, picks = now.text[len(before.text) :], sequence.picks[before.num_picks : now.num_picks]
        index = self._indexes[sequence]
        return self._to_choice(Piece(index, sequence, text, picks, now.finish_reason, is_first))

    def _usage(self) -> wire.Usage:
        num_prompt = sum(len(each.prompt) for each in self.sequences[:: self._request.n])
        num_output = sum(len(each.picks) for each in self.sequences)
        return wire.Usage(num_prompt, num_output, num_prompt + num_output)

    def _reply(self, choices: list[object], usage: wire.Usage | None = None) -> wire.Reply[object]:
        return wire.Reply(self._request.model or "", choices, usage, *self._header)


def to_sequences(
    request: wire.SamplingRequest,
    prompts: list[list[int]],
    max_tokens: int | None,
    engine: Engine,
    **wanted: Any,
) -> list[Sequence]:
    """One sequence for each choice, in the order of the reply. Rejects what vLLM rejects."""
    n = request.n or 1
    distribution = engine.default_distribution.but_for(request)
    if engine.task == "classifier":
        raise RequestRejected("this model is a classifier, which writes nothing: use /classify")
    if n > 1 and distribution.temperature == 0:
        raise RequestRejected("n must be 1 at temperature 0")
    if max_tokens and request.min_tokens > max_tokens:
        raise RequestRejected("min_tokens must not be above max_tokens")
    if len(prompts) * n > wire.MAX_CHOICES:
        raise RequestRejected(f"a request can have {wire.MAX_CHOICES} choices at most")
    grammar = _grammar(request, engine)
    stop = [request.stop] if isinstance(request.stop, str) else request.stop or []
    tokenizer, seed = engine.tokenizer.backend_tokenizer, request.seed
    return [
        Sequence(
            prompt,
            min(max_tokens or engine.context_tokens, engine.room_after(prompt)),
            TextStream(
                tokenizer,
                prompt if engine.task == "causal" else [],
                stop,
                request.skip_special_tokens,
            ),
            distribution,
            request.min_tokens,
            uniform=random.random if seed is None else random.Random(seed + j).random,
            guide=Guide(grammar) if grammar else None,
            **wanted,
        )
        for prompt, j in itertools.product(prompts, range(n))
    ]


def _grammar(request: wire.SamplingRequest, engine: Engine) -> Grammar | None:
    if (schema := _schema(request)) is None:
        return None
    conflicts = {
        "a collaborating pair": engine.is_pair,
        "an encoder-decoder": engine.task != "causal",
        "min_tokens, since a finished value can only end": request.min_tokens,
        "allowed_token_ids": getattr(request, "allowed_token_ids", None),
    }
    for conflict, is_there in conflicts.items():
        if is_there:
            raise RequestRejected(f"a JSON schema cannot be used with {conflict}")
    return compile_schema(schema, engine.tokenizer)


def _schema(request: wire.SamplingRequest) -> dict[str, Any] | str | None:
    form, outputs = request.response_format, request.structured_outputs
    if form is None or form.type == "text":
        if outputs and outputs.json is None:
            raise RequestRejected("structured_outputs needs json")
        return outputs.json if outputs else None
    if outputs:
        raise RequestRejected("give either response_format or structured_outputs")
    if form.type == "json_object":
        return {"type": "object"}
    if form.json_schema is None:
        raise RequestRejected("a response_format of type json_schema needs json_schema")
    return form.json_schema.schema


def floored(logprob: float) -> float:
    """JSON has no minus infinity."""
    return max(logprob, wire.LOGPROB_FLOOR)
