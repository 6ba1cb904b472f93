"""The bodies of vLLM's dialect of the OpenAI API, as the client and the local process share them.

Requests forbid unknown fields: the local process refuses what it cannot do, where vLLM would
ignore it.
"""

from typing import Annotated, Literal

from msgspec import Meta, Struct

MAX_STOP_STRINGS = 4
MAX_NAMED_TOKENS = 128
MAX_TOP_LOGPROBS = 20
MAX_PROMPTS = 1024
MAX_CHOICES = 16384
MAX_FACTOR = 100  # on logits, by temperature or penalty: far from overflowing float32
# Stands for a log-probability of minus infinity, and for entries that vLLM has corrupted.
LOGPROB_FLOOR = -9999.0

TokenId = Annotated[int, Meta(ge=0)]
StopString = Annotated[str, Meta(min_length=1)]


def token_key(token_id: int) -> str:
    """A token's name under `return_tokens_as_token_ids`."""
    return f"token_id:{token_id}"


class CompletionRequest(Struct, forbid_unknown_fields=True, omit_defaults=True):
    prompt: str | list[TokenId | str | list[TokenId]]
    model: str | None = None
    n: Annotated[int, Meta(ge=1, le=MAX_CHOICES)] = 1
    max_tokens: Annotated[int, Meta(ge=1)] = 16
    min_tokens: Annotated[int, Meta(ge=0)] = 0
    # vLLM fills the next five from the model's generation config when they are left out.
    temperature: Annotated[float, Meta(ge=0, le=MAX_FACTOR)] | None = None
    top_k: Annotated[int, Meta(ge=-1)] | None = None
    top_p: Annotated[float, Meta(gt=0, le=1)] | None = None
    min_p: Annotated[float, Meta(ge=0, le=0)] | None = None
    repetition_penalty: Annotated[float, Meta(ge=1 / MAX_FACTOR, le=MAX_FACTOR)] | None = None
    seed: int | None = None
    stop: StopString | Annotated[list[StopString], Meta(max_length=MAX_STOP_STRINGS)] | None = None
    logprobs: Annotated[int, Meta(ge=0, le=MAX_TOP_LOGPROBS)] | None = None
    logprob_token_ids: Annotated[list[TokenId], Meta(max_length=MAX_NAMED_TOKENS)] | None = None
    add_special_tokens: bool = True
    skip_special_tokens: bool = True
    spaces_between_special_tokens: bool = True  # the local process never adds any
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    stream: bool = False


class Logprobs(Struct):
    tokens: list[str]
    token_logprobs: list[float]
    top_logprobs: list[dict[str, float]]


class Choice(Struct):
    index: int
    text: str
    finish_reason: Literal["stop", "length"]
    stop_reason: str | int | None = None
    logprobs: Logprobs | None = None
    token_ids: list[int] | None = None
    prompt_token_ids: list[int] | None = None


class Usage(Struct):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int


class Completion(Struct):
    model: str
    choices: list[Choice]
    usage: Usage
    id: str = ""
    created: int = 0
    object: str = "text_completion"


class TokenizeRequest(Struct, forbid_unknown_fields=True, omit_defaults=True):
    model: str | None = None
    prompt: str | None = None
    messages: list[dict[str, str]] | None = None
    add_special_tokens: bool | None = None  # left out: true for a prompt, false for messages


class Tokenized(Struct):
    tokens: list[int]
    count: int
    max_model_len: int


class DetokenizeRequest(Struct, forbid_unknown_fields=True):
    tokens: list[TokenId]
    model: str | None = None


class Detokenized(Struct):
    prompt: str


class ModelCard(Struct):
    id: str
    max_model_len: int | None = None
    object: str = "model"
    # The local process's extension: how many sequences in flight keep it full.
    max_in_flight: int | None = None


class ModelList(Struct):
    data: list[ModelCard]
    object: str = "list"


class ErrorDetail(Struct):
    message: str
    code: int | str | None = None


class ErrorReply(Struct):
    error: ErrorDetail
