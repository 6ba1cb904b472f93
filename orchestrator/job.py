"""A job's settings. `docs/jobs.md` says what each one means."""

import difflib
import math
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, model_validator

from loomwork.clients.wire import MAX_FACTOR, Quantize
from loomwork.orchestrator.templates import Template

DEFAULT_JUDGE_TEMPLATE = '''\
Read the response and answer the question about it.

Prompt: {prompt}

Response:
"""
{response}
"""

Question: {question} Answer only Yes or No.'''

API_KEY_VARIABLE = "LOOMWORK_API_KEY"
_DEFAULT_SAMPLES = 8


def _check_url(url: str) -> str:
    parts = urlsplit(url)
    if "@" in url or parts.query or parts.fragment:
        # The URL is stored and logged, so it is not repeated here.
        raise ValueError("a server URL takes no password or query; put a key in LOOMWORK_API_KEY")
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
        raise ValueError(f"{url!r} is not a URL such as http://127.0.0.1:8000")
    return url


Count = Annotated[int, Field(ge=1)]
Text = Annotated[str, Field(min_length=1)]
Words = Annotated[list[Text], Field(min_length=1)]
Chat = bool | Literal["auto"]
Dtype = Literal["auto", "float32", "bfloat16", "float16"]


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown(cls, data: Any) -> Any:
        for key in data if isinstance(data, dict) else ():
            if key not in cls.model_fields:
                raise ValueError(f"unknown setting {key!r}; did you mean {cls._nearest(key)!r}?")
        return data

    @classmethod
    def _nearest(cls, key: str) -> str:
        """The setting that is spelt most like `key`, unless another section has exactly it."""
        for name, section in _SECTIONS.items():
            if key in section.model_fields:
                return f"{name}.{key}"
        return difflib.get_close_matches(str(key), cls.model_fields, n=1, cutoff=0)[0]


class InputSettings(Section):
    template: Text = "{prompt}"
    chat: Chat = "auto"
    response_start: str = ""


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
    api_key_env: Text = API_KEY_VARIABLE
    max_in_flight: Count | None = None
    timeout_seconds: float = Field(default=600.0, gt=0)
    outage_seconds: float = Field(default=3600.0, ge=0)


class GeneratorSettings(ModelSettings):
    temperature: float = Field(default=1.0, ge=0, le=MAX_FACTOR)
    top_k: int = Field(default=50, ge=0)
    top_p: float = Field(default=1.0, gt=0, le=1)
    repetition_penalty: float = Field(default=1.0, ge=1 / MAX_FACTOR, le=MAX_FACTOR)
    step_tokens: Count = 32
    max_tokens: Count = 256
    min_tokens: int = Field(default=0, ge=0)
    stop: list[Text] = []

    @model_validator(mode="after")
    def _check_lengths(self) -> Self:
        if self.min_tokens > self.max_tokens:
            raise ValueError(f"min_tokens is above max_tokens ({self.max_tokens})")
        return self


class QuestionsSettings(ModelSettings):
    kind: Literal["questions"] = "questions"
    weight: float = 1.0
    questions: Words
    template: Text = DEFAULT_JUDGE_TEMPLATE
    chat: Chat = "auto"
    answer_suffix: str = ""
    yes: Words = ["yes"]
    no: Words = ["no"]
    alpha: float | None = None
    min_coverage: float = Field(default=0.05, ge=0, le=1)

    @model_validator(mode="after")
    def _check(self) -> Self:
        for name in ("response", "question"):
            if name not in Template(self.template).names:
                raise ValueError(f"the template needs {{{name}}}")
        if len(set(self.questions)) < len(self.questions):
            raise ValueError("a question is there twice")
        if self.model is None and not self.servers:
            for name, field in ModelSettings.model_fields.items():
                if getattr(self, name) != field.default:
                    raise ValueError(f"this scorer uses the generator, so set generator.{name}")
        return self


class SearchSettings(Section):
    """A size of 0 stands for one that was left unset; `Job` works those out."""

    strategy: Literal["weave", "best_of_n"] = "weave"
    budget: Count = 0
    round_budget: Count = 0
    n_expand: Count = 4
    beam_width: Count = 0
    max_lookahead: Count = 3
    temperature: float = Field(default=0.25, ge=0)
    results: Count = 1
    complete: bool = True


class LocalSettings(Section):
    cache_gib: float | None = Field(default=None, gt=0)


class Job(Section):
    seed: int = Field(default=0, ge=-(2**63), lt=2**63)
    input: InputSettings = InputSettings()
    generator: GeneratorSettings = GeneratorSettings()
    scorer: list[QuestionsSettings] = []
    search: SearchSettings = SearchSettings()
    local: LocalSettings = LocalSettings()

    @model_validator(mode="after")
    def _size_search(self) -> Self:
        search, generator = self.search, self.generator
        if search.strategy == "weave" and not self.scorer:
            raise ValueError(
                "weave needs a scorer: give a --question, or sample with --strategy best_of_n"
            )
        beam_width = search.beam_width or search.results
        round_budget = search.round_budget or 2 * search.n_expand * beam_width
        if search.strategy == "weave":
            # A round commits one step, so this many rounds reach the end of a response.
            budget = round_budget * math.ceil(generator.max_tokens / generator.step_tokens)
        else:
            budget = search.results * (_DEFAULT_SAMPLES if self.scorer else 1)
        budget = search.budget or budget
        if search.results > budget:
            raise ValueError(f"search.results is above search.budget ({budget})")
        if search.results > 1 and not generator.temperature:
            raise ValueError("at generator.temperature 0, all of a row's results would be the same")
        sizes = {"beam_width": beam_width, "round_budget": round_budget, "budget": budget}
        self.__dict__["search"] = search.model_copy(update=sizes)  # frozen only once it is built
        return self


_SECTIONS: dict[str, type[Section]] = {
    "generator": GeneratorSettings,
    "search": SearchSettings,
    "input": InputSettings,
    "scorer": QuestionsSettings,
    "local": LocalSettings,
}
