"""The bodies of OpenAI's chat completions, as far as the local process serves them."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from loomwork.clients.wire import FinishReason, NumLogprobs, NumTokens, SamplingRequest

Empty = Annotated[list[object], Meta(max_length=0)]


class TextPart(Struct):
    type: Literal["text"]
    text: str


class Turn(Struct):
    """Clients send back a reply's message with all its fields, so unknown ones are let through."""

    role: str
    content: str | list[TextPart]
    tool_calls: Empty | None = None


class ChatRequest(SamplingRequest):
    messages: Annotated[list[Turn], Meta(min_length=1)]
    max_completion_tokens: NumTokens | None = None
    max_tokens: NumTokens | None = None  # its older name
    logprobs: bool | None = False
    top_logprobs: NumLogprobs | None = None
    tools: Empty | None = None


class Said(Struct, omit_defaults=True):
    content: str
    role: str | None = None  # only in the first chunk of a stream


class TokenLogprob(Struct, omit_defaults=True):
    token: str
    logprob: float
    bytes: list[int]
    top_logprobs: list["TokenLogprob"] | None = None


class ChatLogprobs(Struct):
    content: list[TokenLogprob]


class ChatChoice(Struct, omit_defaults=True):
    index: int
    finish_reason: FinishReason | None
    logprobs: ChatLogprobs | None
    message: Said | None = None
    delta: Said | None = None  # in a stream, in place of the message
