"""Replies of OpenAI-style completions and chat APIs, with room for how services differ."""

from contextlib import suppress
from typing import Any

from msgspec import Struct

from loomwork.clients.tool_calls import to_call, write_calls
from loomwork.clients.wire import is_logprob

_SAME_LOGPROB = 0.1


class Token(Struct):
    token: str
    logprob: float | None = None
    top_logprobs: list["Token"] | None = None


class Logprobs(Struct):
    """A chat has `content`. A completion has the other two, or on some servers `content`."""

    content: list[Token] | None = None
    token_logprobs: list[float | None] | None = None
    top_logprobs: list[dict[str, float | None] | None] | None = None


class Said(Struct):
    content: str | None = None
    refusal: str | None = None
    # A thought, under DeepSeek's and SGLang's name and under vLLM's and OpenRouter's.
    reasoning_content: str | None = None
    reasoning: Any = None
    tool_calls: list[dict[str, Any]] | None = None


class Choice(Struct):
    finish_reason: str | None = None
    text: str | None = None
    message: Said | None = None
    delta: Said | None = None
    logprobs: Logprobs | None = None
    # The stop string or the token that ended it, under SGLang's name and under vLLM's.
    matched_stop: str | int | None = None
    stop_reason: str | int | None = None

    @property
    def content(self) -> str:
        said = self.message or self.delta
        return (said.content if said else self.text) or ""

    @property
    def thinking(self) -> str:
        said = self.message or Said()
        return said.reasoning_content or (said.reasoning if isinstance(said.reasoning, str) else "")

    @property
    def whole_text(self) -> str:
        """With any tool calls written out. One that is malformed is kept as it came."""
        if not (calls := self.message and self.message.tool_calls):
            return self.content
        with suppress(ValueError):
            calls = list(map(to_call, calls))
        return write_calls(self.content, ({"function": each.get("function")} for each in calls))

    @property
    def is_refused(self) -> bool:
        return self.finish_reason == "content_filter" or bool(self.message and self.message.refusal)

    @property
    def token_logprobs(self) -> list[float | None]:
        listed = self.logprobs or Logprobs()
        return listed.token_logprobs or [token.logprob for token in listed.content or []]

    @property
    def first_top_logprobs(self) -> list[tuple[str, float | None]]:
        listed = self.logprobs or Logprobs()
        if listed.content:
            return [(each.token, each.logprob) for each in listed.content[0].top_logprobs or []]
        return list((listed.top_logprobs[0] or {}).items()) if listed.top_logprobs else []

    @property
    def has_lost_a_top_token(self) -> bool:
        """The token that was drawn is likely enough to be listed, and its value is not there.

        A list that is keyed by text keeps only one of two tokens that are spelt alike.
        """
        values = [value for _, value in self.first_top_logprobs if is_logprob(value)]
        own = next(iter(self.token_logprobs), None)
        if own is None or not values or own <= min(values):
            return False
        return all(abs(own - value) > _SAME_LOGPROB for value in values)


class Counts(Struct):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    total_tokens: int | None = None


class Reply(Struct):
    choices: list[Choice]
    usage: Counts | None = None
    model: object = None
