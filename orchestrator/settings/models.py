"""Which model plays a role, how it is reached or loaded, and how it samples."""

import re
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, BeforeValidator, Field, JsonValue, model_validator

from loomwork.clients.abilities import Dialect
from loomwork.clients.identity import weights_name
from loomwork.clients.wire import MAX_FACTOR, Quantize
from loomwork.orchestrator.schemas import to_schema
from loomwork.orchestrator.settings.collaborate import CollaborateSettings
from loomwork.orchestrator.settings.extra_body import check_extra_body, grammar_in
from loomwork.orchestrator.settings.json_source import column_named, read_json
from loomwork.orchestrator.settings.launch import LaunchSettings
from loomwork.orchestrator.settings.section import Count, Section, Text

API_KEY_VARIABLE = "LOOMWORK_API_KEY"
VARIABLE = re.compile(r"\$\{([A-Za-z_]\w*)\}")
DEFAULT_TOP_K = 50
# Not `token` by itself as an ending: `eos_token` and its like are no secrets.
_SECRET_NAME = re.compile(
    r"(^token|(api|access|secret|private)_?key|(access|auth|api|hf|session|bearer)_?token"
    r"|secret|password|authorization|credentials?)$",
    re.IGNORECASE,
)

Dtype = Literal["auto", "float32", "bfloat16", "float16"]
Price = Annotated[float, Field(ge=0)]  # of a million tokens


def _check_url(url: str) -> str:
    parts = urlsplit(url)
    if "@" in url or parts.query or parts.fragment:
        # The URL is stored and logged, so it is not repeated here.
        raise ValueError("a server URL takes no password or query; put a key in LOOMWORK_API_KEY")
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
        raise ValueError(f"{url!r} is not a URL such as http://127.0.0.1:8000")
    return url


def _check_headers(headers: dict[str, str]) -> dict[str, str]:
    """A job is stored and shown, so it holds only where each value comes from."""
    for name, value in headers.items():
        if not re.fullmatch(r"[A-Za-z0-9_.-]+", name):
            raise ValueError("a header's name must be letters, digits and hyphens")
        if not (VARIABLE.search(value) and value.isprintable()):
            raise ValueError(
                f"the value of {name} would be stored with the job, so take it from the "
                'environment, as in "${MY_TOKEN}" or "Basic ${MY_LOGIN}"'
            )
    return headers


def _check_no_secret(fields: dict[str, JsonValue]) -> dict[str, JsonValue]:
    for name, value in fields.items():
        if isinstance(value, dict):
            _check_no_secret(value)
        elif isinstance(value, str) and _SECRET_NAME.search(name.replace("-", "_")):
            raise ValueError(
                f"the value of {name} would be stored with the job, so send it by api_key_env "
                "or headers"
            )
    return fields


def _check_tags(tags: list[str]) -> list[str]:
    if len(tags) not in (0, 2) or any(tag != tag.strip() for tag in tags):
        raise ValueError('must be two bare tags, as in ["<think>", "</think>"], or []')
    return tags


def _read_schema(value: Any) -> Any:
    if hasattr(value, "model_json_schema"):  # a pydantic model, in Python
        value = value.model_json_schema()
    if (value := read_json(value)) is not None and not column_named(value):
        to_schema(value)
    return value


class LoadSettings(Section):
    """How the local process loads a model."""

    dtype: Dtype = "auto"
    quantize: Quantize | None = None
    device_map: Text | dict[str, int | Text] | None = None
    trust_remote_code: bool = False


class ModelSettings(LoadSettings):
    """Which model, and how to reach it."""

    model: Text | None = None
    servers: list[Annotated[str, AfterValidator(_check_url)]] = []
    launch: LaunchSettings | None = None
    dialect: Literal["auto", Dialect] = "auto"
    context_tokens: Count | None = None
    weights: Annotated[Text, AfterValidator(weights_name)] | None = None
    api_key_env: Text | None = None
    api_key_file: Text | None = None
    headers: Annotated[dict[str, str], AfterValidator(_check_headers)] = {}
    ca_file: Text | None = None
    max_in_flight: Count | None = None
    timeout_seconds: float = Field(default=600.0, gt=0)
    outage_seconds: float = Field(default=3600.0, ge=0)
    prompt_price: Price | None = None
    generated_price: Price | None = None

    @property
    def is_priced(self) -> bool:
        return self.prompt_price is not None or self.generated_price is not None

    @model_validator(mode="after")
    def _check_key(self) -> Self:
        if self.api_key_file and self.api_key_env:
            raise ValueError("set api_key_env or api_key_file, not both")
        return self


class GeneratorSettings(ModelSettings):
    temperature: float = Field(default=1.0, ge=0, le=MAX_FACTOR)
    top_k: int | None = Field(default=None, ge=0)  # unset: the default, if the server has top-k
    top_p: float = Field(default=1.0, gt=0, le=1)
    repetition_penalty: float = Field(default=1.0, ge=1 / MAX_FACTOR, le=MAX_FACTOR)
    step_tokens: Count = 32
    step_delimiter: Text | None = None
    max_tokens: Count = 256
    min_tokens: int = Field(default=0, ge=0)
    stop: list[Text] = []
    thinking: Annotated[list[Text], AfterValidator(_check_tags)] = ["<think>", "</think>"]
    json_schema: Annotated[JsonValue, BeforeValidator(_read_schema)] = None
    extra_body: Annotated[
        dict[str, JsonValue], AfterValidator(check_extra_body), AfterValidator(_check_no_secret)
    ] = {}
    collaborate: CollaborateSettings | None = None

    @property
    def grammar(self) -> str | None:
        """The name of the setting, if any, that holds a response to a grammar."""
        if self.json_schema is not None:
            return "json_schema"
        return (name := grammar_in(self.extra_body)) and f"extra_body.{name}"

    @property
    def usual_step_tokens(self) -> int:
        """With a delimiter it is a guess, since `step_tokens` is then only a limit."""
        return min(self.step_tokens, 32) if self.step_delimiter else self.step_tokens

    @model_validator(mode="after")
    def _check_lengths(self) -> Self:
        if self.min_tokens > self.max_tokens:
            raise ValueError(f"min_tokens is above max_tokens ({self.max_tokens})")
        if self.step_delimiter in self.stop:
            raise ValueError("step_delimiter ends a step and stop a response, so they must differ")
        return self

    @model_validator(mode="after")
    def _check_schema(self) -> Self:
        if self.json_schema is None:
            return self
        if self.stop or self.min_tokens:
            name = "stop" if self.stop else "min_tokens"
            raise ValueError(f"json_schema says where a response ends, so leave out {name}")
        if other := grammar_in(self.extra_body):
            raise ValueError(f"set json_schema or extra_body.{other}, not both")
        return self

    @model_validator(mode="after")
    def _check_pair(self) -> Self:
        if self.collaborate and not self.model:
            raise ValueError("collaborate needs model, which is the small one of the pair")
        if self.collaborate and self.dialect not in ("auto", "vllm"):
            raise ValueError("a pair is served only by Loomwork: leave out dialect")
        if self.collaborate and self.launch:
            raise ValueError(
                "a pair needs whole logits, which vLLM does not give: leave out launch, and the "
                "pair runs in the local process"
            )
        return self
