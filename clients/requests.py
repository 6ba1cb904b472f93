"""What the orchestrator asks of a model and what it gets back, in no server's dialect."""

from collections.abc import Callable, Mapping, Sequence
from enum import StrEnum
from types import MappingProxyType
from typing import Any, Literal, Self

from msgspec import Struct, json

from loomwork.clients.token_logits import TokenLogits
from loomwork.clients.tool_calls import for_server

type Message = dict[str, Any]  # `role` and `content` are text


# What a chat template takes besides the messages: `tools` and `chat_template_kwargs`.
type Framing = Mapping[str, Any]
NO_FRAMING: Framing = MappingProxyType({})


class Dialogue(Struct, frozen=True):
    """Messages for a server that applies the chat template itself."""

    turns: tuple[tuple[str, str], ...]  # each a role and what it says
    whole: bytes = b""  # the request's fields as JSON, if the turns are not all

    @classmethod
    def of(cls, messages: Sequence[Message], framing: Framing = NO_FRAMING) -> Self:
        turns = tuple((message["role"], message["content"]) for message in messages)
        if not framing and all(len(message) == 2 for message in messages):
            return cls(turns)
        return cls(turns, json.encode({"messages": for_server(messages), **framing}))

    @classmethod
    def asking(cls, text: str, framing: Framing = NO_FRAMING) -> Self:
        return cls.of([{"role": "user", "content": text}], framing)

    @property
    def fields(self) -> dict[str, Any]:
        if self.whole:
            return json.decode(self.whole, type=dict[str, Any])
        return {"messages": [{"role": role, "content": content} for role, content in self.turns]}


type Prompt = str | tuple[int, ...] | Dialogue

# What a decoder writes in place of a character whose last bytes are still to come.
REPLACEMENT = "\ufffd"


_CHARS_PER_TOKEN = 4


def estimate_tokens(prompt: Prompt) -> int:
    if isinstance(prompt, tuple):
        return len(prompt)
    if isinstance(prompt, str):
        return len(prompt) // _CHARS_PER_TOKEN + 1
    if prompt.whole:
        return len(prompt.whole) // _CHARS_PER_TOKEN
    return sum(estimate_tokens(content) for _, content in prompt.turns)


def trivial_request(is_dialogue: bool) -> tuple[Prompt, int]:
    """A prompt, and a number of tokens. A model that reasons may refuse to stop after one."""
    return (Dialogue.asking("Hello"), 16) if is_dialogue else ("Hello", 1)


class Usage(Struct):
    generated_tokens: int = 0
    prompt_tokens: int = 0


class Route(StrEnum):
    """How a pair of models came by a token."""

    SMALL = "s"  # it was not routed
    AGREED = "a"  # it was, and is what the small model alone would have chosen
    MISMATCHED = "m"


class Sampling(Struct, frozen=True):
    """Continue a prompt `n` times."""

    n: int = 1
    max_tokens: int = 1
    min_tokens: int = 0
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    repetition_penalty: float = 1.0
    stop: tuple[str, ...] = ()
    trace_top_k: int = 0  # of each model of a pair, at each token
    # JSON texts, since a sampling is hashed: a schema for the whole sample, and fields to add.
    schema: str = ""
    extra_body: str = ""

    def added_fields(self, carrying: Callable[[Any], dict[str, Any]]) -> dict[str, Any]:
        """`carrying` gives the fields in which a dialect sends a schema."""
        fields = carrying(json.decode(self.schema)) if self.schema else {}
        return fields | json.decode(self.extra_body or "{}", type=dict[str, Any])


class Sample(Struct, frozen=True, gc=False):
    """One continuation. `text` ends with the stop string if a server found one, and has no EOS.

    `token_ids` and `logprobs` include whatever ended it. If `ends_mid_character`, `text` may lack
    its last characters. `logprobs` is empty unless all are known. A server with no tokenizer gives
    `num_tokens` in place of `token_ids`, may leave the stop string out, and may refuse.
    A pair gives a `Route` and a piece of text for each token, and if asked a trace, which stays
    JSON to stay small.
    """

    text: str
    token_ids: list[int]
    logprobs: list[float]
    finish: Literal["eos", "stop", "length", "refused"]
    ends_mid_character: bool = False
    num_tokens: int = 0
    routing: str = ""
    trace: tuple[bytes, ...] = ()
    pieces: tuple[str, ...] = ()
    thinking: str = ""  # where a chat API gives it apart from the text

    @property
    def size(self) -> int:
        return len(self.token_ids) or self.num_tokens


class Readout(Struct, frozen=True):
    """Read the log-probabilities of named tokens in the position after a prompt.

    Where a server lists only its likeliest tokens, `answers` are named instead: each is some words
    in lower case, whose tokens are summed.
    """

    token_ids: tuple[int, ...]
    add_special_tokens: bool = True
    answers: tuple[tuple[str, ...], ...] = ()


class TopTokens(Struct, frozen=True, tag=True):
    """Read the likeliest tokens in the position after a prompt, the likeliest first."""

    count: int


class Likelihood(Struct, frozen=True, tag=True):
    """Read the sum of the log-probabilities of a prompt's own tokens, from number `start` on."""

    start: int = 1  # nothing predicts a first token


class ClassLogits(Struct, frozen=True, tag=True):
    """Read the outputs of a classification head, before any softmax or sigmoid."""

    add_special_tokens: bool = True


# Each gives the same reading whenever it is asked. Only vLLM's dialect has the last four.
type Query = Readout | TopTokens | Likelihood | ClassLogits | TokenLogits


class Reading(Struct, frozen=True, gc=False):
    """Finite values, in the order of a readout's `token_ids` or `answers`, or as a query says."""

    logprobs: list[float]
    num_prompt_tokens: int
    coverage: float | None = None  # of `answers`: the probability that was really listed
    token_ids: tuple[int, ...] = ()  # of top tokens
