"""One route of an OpenAI-style API, completions or chat, and the fields that it takes."""

from dataclasses import dataclass, field
from typing import Any

from loomwork.clients.abilities import EXTENSIONS, Judging, Route
from loomwork.clients.errors import BadReply
from loomwork.clients.http import Transport
from loomwork.clients.openai_wire import Counts, Reply
from loomwork.clients.requests import Dialogue, Prompt, Sampling, Usage, estimate_tokens
from loomwork.clients.wire import MAX_STOP_STRINGS

_UNFINISHED = (None, "abort", "error")


def _response_format(schema: Any) -> dict[str, Any]:
    named = {"name": "response", "schema": schema}
    return {"response_format": {"type": "json_schema", "json_schema": named}}


@dataclass
class Endpoint:
    """It starts with the least that any service takes, and probing adds to that."""

    transport: Transport
    model: str
    usage: Usage
    path: str
    is_chat: bool
    length_field: str = "max_tokens"
    fields: set[str] = field(default_factory=set)
    lifts_top_k: bool = False  # top_k = -1 overrides a limit in the model's own configuration
    num_top_tokens: int = 0
    max_choices: int = 1
    replies_as: object = None  # the model that its latest reply named

    @property
    def route(self) -> Route:
        judging: Judging = "top_logprobs" if self.num_top_tokens else "votes"
        return Route(frozenset(self.fields & EXTENSIONS.keys()), judging)

    def sampling_fields(self, sampling: Sampling) -> dict[str, Any]:
        """A neutral value goes only where it is taken, and any other even where it is refused."""
        neutral = {"temperature": 1.0, "top_p": 1.0, **EXTENSIONS}
        fields = {
            name: getattr(sampling, name)
            for name, value in neutral.items()
            if name in self.fields or getattr(sampling, name) != value
        }
        if not sampling.top_k:
            fields.pop("top_k", None)
            fields |= {"top_k": -1} if self.lifts_top_k else {}
        if sampling.stop and "stop" in self.fields:
            fields["stop"] = sampling.stop[:MAX_STOP_STRINGS]
        return fields | sampling.added_fields(_response_format)

    def logprob_fields(self, num_top_tokens: int) -> dict[str, Any]:
        if self.is_chat:
            return {"logprobs": True, "top_logprobs": num_top_tokens}
        return {"logprobs": num_top_tokens}

    def body(self, prompt: Prompt, max_tokens: int, fields: dict[str, Any]) -> dict[str, Any]:
        text = prompt.fields if isinstance(prompt, Dialogue) else {"prompt": prompt}
        return {"model": self.model, **text, self.length_field: max_tokens, **fields}

    async def complete(self, prompt: Prompt, max_tokens: int, fields: dict[str, Any]) -> Reply:
        reply = await self.transport.call(self.path, self.body(prompt, max_tokens, fields), Reply)
        self.replies_as = reply.model
        counts, choices = reply.usage or Counts(), reply.choices
        # A spending cap must hold where a server counts nothing, one choice only, or its thinking
        # in the total alone.
        prompt_tokens = counts.prompt_tokens or estimate_tokens(prompt)
        counted = max(counts.completion_tokens or 0, (counts.total_tokens or 0) - prompt_tokens)
        seen = sum(
            max_tokens if choice.finish_reason == "length" else len(choice.token_logprobs)
            for choice in choices
        )
        self.usage.prompt_tokens += prompt_tokens
        self.usage.generated_tokens += max(
            seen, counted or sum(estimate_tokens(choice.content) for choice in choices)
        )
        if not choices or any(
            choice.finish_reason in _UNFINISHED
            or not (
                choice.is_refused or (choice.message if self.is_chat else choice.text) is not None
            )
            for choice in choices
        ):
            raise BadReply(f"{self.transport.url}{self.path} sent no text, or an unfinished choice")
        return reply
