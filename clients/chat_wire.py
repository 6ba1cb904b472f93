"""The bodies of OpenAI's chat completions, as far as the local process serves them."""

from typing import Annotated, Any, Literal

from msgspec import UNSET, Meta, Struct, UnsetType

from loomwork.clients.requests import Message
from loomwork.clients.wire import FinishReason, NumLogprobs, NumTokens, SamplingRequest


class TextPart(Struct):
    type: Literal["text"]
    text: str


class Function(Struct):
    """A template prints a tool whole, so these are vLLM's fields, in its order, with its nulls."""

    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | UnsetType | None = UNSET

    def __post_init__(self) -> None:
        if self.strict is None:
            self.strict = UNSET


class Tool(Struct, kw_only=True):
    type: Literal["function"] = "function"
    function: Function


class FunctionCall(Struct):
    name: str
    arguments: str  # JSON


class ToolCall(Struct):
    id: str
    type: Literal["function"]
    function: FunctionCall


class Turn(Struct):
    """Clients send back a reply's message with all its fields, so unknown ones are let through."""

    role: str
    content: str | list[TextPart] | None = None
    name: str | None = None
    reasoning: str | None = None
    tool_calls: list[ToolCall] | None = None
    tool_call_id: str | None = None


class ChatRequest(SamplingRequest):
    messages: Annotated[list[Message], Meta(min_length=1)]  # each is a `Turn`
    max_completion_tokens: NumTokens | None = None
    max_tokens: NumTokens | None = None  # its older name
    logprobs: bool | None = False
    top_logprobs: NumLogprobs | None = None
    tools: list[dict[str, Any]] | None = None  # each is a `Tool`
    tool_choice: Literal["auto", "none"] | None = None  # either way, a reply is only text
    chat_template_kwargs: dict[str, Any] | None = None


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
