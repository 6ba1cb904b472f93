"""The bodies of vLLM's dialect of the OpenAI API, as the client and the local process share them.

Requests forbid unknown fields: the local process refuses what it cannot do, where vLLM would
ignore it.
"""

from typing import Annotated, Any, Literal, TypeGuard

from msgspec import UNSET, Meta, Raw, Struct, UnsetType

from loomwork.clients.requests import Message

MAX_STOP_STRINGS = 4
MAX_NAMED_TOKENS = 128
MAX_TOP_LOGPROBS = 20
MAX_NEXT_LOGPROBS = 2500  # the local process's own limit, for a completion of one token
MAX_TRACED_TOKENS = 1000
MAX_PROMPTS = 1024
MAX_BODY_BYTES = 256 * 2**20
MAX_CHOICES = 16384
MAX_FACTOR = 100  # on logits, by temperature or penalty: far from overflowing float32
# Stands for a log-probability of minus infinity, and for entries that vLLM has corrupted.
LOGPROB_FLOOR = -9999.0
LOGPROB_CEILING = 1e-3  # 0, with room for rounding

TokenId = Annotated[int, Meta(ge=0)]
StopString = Annotated[str, Meta(min_length=1)]


def token_key(token_id: int) -> str:
    """A token's name under `return_tokens_as_token_ids`."""
    return f"token_id:{token_id}"


def is_logprob(value: float | None) -> TypeGuard[float]:
    return value is not None and LOGPROB_FLOOR < value <= LOGPROB_CEILING


def all_or_none(values: list[float | None]) -> list[float]:
    """A sum of log-probabilities with one left out would be a made-up number."""
    known = [value for value in values if is_logprob(value)]
    return known if len(known) == len(values) else []


FinishReason = Literal["stop", "length"]
Task = Literal["causal", "encoder-decoder", "classifier"]
Quantize = Literal["8bit", "4bit"]
Inputs = str | list[TokenId | str | list[TokenId]]
NumTokens = Annotated[int, Meta(ge=1)]
NumLogprobs = Annotated[int, Meta(ge=0, le=MAX_TOP_LOGPROBS)]
Zero = Annotated[float, Meta(ge=0, le=0)]  # for what is not implemented, but may be switched off


class StreamOptions(Struct, forbid_unknown_fields=True):
    include_usage: bool | None = None


class NamedSchema(Struct):
    """OpenAI's `name`, `description` and `strict` change nothing, as in vLLM."""

    schema: dict[str, Any]


class ResponseFormat(Struct, omit_defaults=True):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None


class StructuredOutputs(Struct, forbid_unknown_fields=True, omit_defaults=True):
    json: dict[str, Any] | str | None = None


class SamplingRequest(Struct, forbid_unknown_fields=True, omit_defaults=True, kw_only=True):
    """What a completion and a chat completion have in common."""

    model: str | None = None
    n: Annotated[int, Meta(ge=1, le=MAX_CHOICES)] | None = 1
    min_tokens: Annotated[int, Meta(ge=0)] = 0
    # Left out, the next five come from the model's generation config.
    temperature: Annotated[float, Meta(ge=0, le=MAX_FACTOR)] | None = None
    top_k: Annotated[int, Meta(ge=-1)] | None = None
    top_p: Annotated[float, Meta(gt=0, le=1)] | None = None
    min_p: Zero | None = None
    repetition_penalty: Annotated[float, Meta(ge=1 / MAX_FACTOR, le=MAX_FACTOR)] | None = None
    frequency_penalty: Zero | None = None
    presence_penalty: Zero | None = None
    logit_bias: Annotated[dict[str, float], Meta(max_length=0)] | None = None
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    seed: int | None = None
    stop: StopString | Annotated[list[StopString], Meta(max_length=MAX_STOP_STRINGS)] | None = None
    skip_special_tokens: bool = True
    spaces_between_special_tokens: bool = True  # the local process never adds any
    stream: bool | None = False
    stream_options: StreamOptions | None = None
    user: str | None = None


class CompletionRequest(SamplingRequest):
    prompt: Inputs
    max_tokens: NumTokens | None = 16  # null: as many as the context holds
    logprobs: Annotated[int, Meta(ge=0, le=MAX_NEXT_LOGPROBS)] | None = None
    prompt_logprobs: NumLogprobs | None = None
    echo: bool | None = False
    best_of: Annotated[int, Meta(ge=1, le=1)] | None = None
    logprob_token_ids: Annotated[list[TokenId], Meta(max_length=MAX_NAMED_TOKENS)] | None = None
    allowed_token_ids: Annotated[tuple[TokenId, ...], Meta(min_length=1)] | None = None
    add_special_tokens: bool = True
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    trace_top_k: Annotated[int, Meta(ge=0, le=MAX_TRACED_TOKENS)] = 0  # a pair's extension

    @property
    def is_a_reading(self) -> bool:
        return bool(self.logprob_token_ids) or self.prompt_logprobs is not None


class Logprobs(Struct):
    tokens: list[str]
    token_logprobs: list[float]
    top_logprobs: list[dict[str, float]]


class PromptLogprob(Struct):
    logprob: float
    rank: int
    decoded_token: str


class Likeliest(Struct):
    token_ids: list[int]
    logprobs: list[float]


class TracedToken(Struct):
    token_id: int
    token: str
    routed: bool
    mismatched: bool
    small: Likeliest
    large: Likeliest


class Choice(Struct):
    index: int
    text: str
    finish_reason: FinishReason | None  # null only in a stream
    stop_reason: str | int | None = None
    logprobs: Logprobs | None = None
    token_ids: list[int] | None = None
    prompt_token_ids: list[int] | None = None
    prompt_logprobs: list[dict[int, PromptLogprob] | None] | None = None
    # A pair's extensions. Each has an entry for each token: a `Route`, and a `TracedToken`.
    routing: str | UnsetType = UNSET
    trace: list[Raw] | UnsetType = UNSET


class Usage(Struct):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int


class Reply[C](Struct):
    """A whole completion or chat completion, or one chunk of a stream."""

    model: str
    choices: list[C]
    usage: Usage | None = None
    id: str = ""
    created: int = 0
    object: str = "text_completion"


Completion = Reply[Choice]


class ClassifyRequest(Struct, forbid_unknown_fields=True, omit_defaults=True):
    model: str | None = None
    input: Inputs | None = None
    messages: list[Message] | None = None
    add_special_tokens: bool | None = None  # left out: true for input, false for messages
    use_activation: bool | None = None  # false gives logits in place of probabilities


class Classified(Struct):
    index: int
    label: str | None
    probs: list[float]
    num_classes: int


class Classification(Struct):
    model: str
    data: list[Classified]
    usage: Usage
    id: str = ""
    created: int = 0
    object: str = "list"
    labels: list[str] | None = None  # the local process's extension: vLLM names only the winner


class TokenizeRequest(Struct, forbid_unknown_fields=True, omit_defaults=True):
    model: str | None = None
    prompt: str | None = None
    messages: list[Message] | None = None
    add_special_tokens: bool | None = None  # left out: true for a prompt, false for messages
    add_generation_prompt: bool = True
    tools: list[dict[str, Any]] | None = None
    chat_template_kwargs: dict[str, Any] | None = None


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
    created: int = 0
    owned_by: str = "loomwork"
    # The local process's extensions: how many sequences in flight keep it full, and what it is.
    max_in_flight: int | None = None
    task: Task = "causal"
    quantize: Quantize | None = None


class ModelList(Struct):
    data: list[ModelCard]
    object: str = "list"


class ErrorDetail(Struct):
    message: str
    code: int | str | None = None


class ErrorReply(Struct):
    error: ErrorDetail
