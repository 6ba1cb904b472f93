"""A job's settings. `docs/jobs.md` leads to what each one means."""

from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, Field, JsonValue, model_validator

from loomwork.orchestrator.settings.collaborate import CollaborateSettings
from loomwork.orchestrator.settings.framing import FramingSettings
from loomwork.orchestrator.settings.json_source import column_named, read_json
from loomwork.orchestrator.settings.launch import LaunchSettings
from loomwork.orchestrator.settings.models import GeneratorSettings, ModelSettings
from loomwork.orchestrator.settings.operation import ClusterSettings, LimitSettings, MetricsSettings
from loomwork.orchestrator.settings.questions import QuestionsSettings
from loomwork.orchestrator.settings.role import SharingSettings
from loomwork.orchestrator.settings.scorers import ScorerSettings
from loomwork.orchestrator.settings.search import STEPWISE, SearchSettings
from loomwork.orchestrator.settings.section import SECTIONS, Chat, Count, Section, Text
from loomwork.orchestrator.settings.sizes import sized
from loomwork.orchestrator.shards import Shard
from loomwork.orchestrator.templates import DEFAULT_TEMPLATE, Template
from loomwork.orchestrator.thinking import is_thinking
from loomwork.orchestrator.tools import to_tools

InputFormat = Literal["jsonl", "json", "csv", "tsv", "txt", "parquet"]


def _read_tools(value: Any) -> Any:
    value = read_json(value)
    return value if value is None or column_named(value) else to_tools(value)


class PromptSettings(FramingSettings):
    template: Text = DEFAULT_TEMPLATE
    system: str | None = None
    chat: Chat = "auto"
    response_start: str = ""
    tools: Annotated[JsonValue, BeforeValidator(_read_tools)] = None

    @property
    def templates(self) -> tuple[str, ...]:
        return self.template, self.system or "", self.response_start

    @property
    def uses_system_column(self) -> bool:
        """A job with a template of its own says itself what each column is for."""
        return self.system is None and self.template == DEFAULT_TEMPLATE

    @property
    def tools_column(self) -> str | None:
        if self.tools is None and self.template in (DEFAULT_TEMPLATE, "{messages}"):
            return "tools"
        return column_named(self.tools)


class InputSettings(PromptSettings):
    shard: Annotated[str, AfterValidator(lambda text: str(Shard.parse(text)))] = "0/1"
    repeat: Count = 1
    format: InputFormat | None = None
    quotes: bool = True
    split: Text | None = None
    subset: Text | None = None

    def num_searches(self, num_rows: int) -> int:
        """That this shard makes of an input with so many rows."""
        return Shard.parse(self.shard).share_of(num_rows) * self.repeat


class PrompterSettings(PromptSettings, GeneratorSettings, SharingSettings):
    """It takes no sampling setting from the generator, even when it uses that model."""


class LocalSettings(Section):
    cache_gib: float | None = Field(default=None, gt=0)
    replicas: Count = 1
    gpus: int | None = Field(default=None, ge=0)


class Writers(BaseModel):
    """What a server needs of a job. The other sections may be missing, or come from flags."""

    generator: GeneratorSettings = GeneratorSettings()
    prompter: PrompterSettings | None = None
    local: LocalSettings = LocalSettings()


class Job(Section):
    seed: int = Field(default=0, ge=-(2**63), lt=2**63)
    input: InputSettings = InputSettings()
    generator: GeneratorSettings = GeneratorSettings()
    prompter: PrompterSettings | None = None
    scorer: list[ScorerSettings] = []
    search: SearchSettings = SearchSettings()
    local: LocalSettings = LocalSettings()
    limits: LimitSettings = LimitSettings()
    cluster: ClusterSettings = ClusterSettings()
    metrics: MetricsSettings = MetricsSettings()

    @property
    def roles(self) -> dict[str, ModelSettings]:
        """The sections that need a model. A job that only scores may need no generator."""
        scorers = {f"scorer.{i}": scorer for i, scorer in enumerate(self.scorer)}
        sections = {"prompter": self.prompter, **scorers}
        others = {name: s for name, s in sections.items() if isinstance(s, SharingSettings)}
        if self.search.strategy == "score" and not any(s.shares_generator for s in others.values()):
            return dict(others)
        return {"generator": self.generator, **others}

    @model_validator(mode="after")
    def _check_launches(self) -> Self:
        for name, role in self.roles.items():
            if role.launch:
                if role.servers:
                    raise ValueError(f"{name} has both launch and servers; keep one of them")
                if not role.model:
                    raise ValueError(f"{name}.launch needs {name}.model")
        return self

    @model_validator(mode="after")
    def _check_writers(self) -> Self:
        strategy = self.search.strategy
        if (grammar := self.generator.grammar) and strategy in (*STEPWISE, "enumerate"):
            raise ValueError(
                f"generator.{grammar} cannot be used with {strategy}, which writes a response in "
                "several requests: a server starts a grammar afresh with each. Use --strategy "
                "best_of_n"
            )
        _check_opening("input", self.input, self.generator)
        if self.prompter:
            _check_opening("prompter", self.prompter, self.prompter)
        return self

    @model_validator(mode="after")
    def _size_search(self) -> Self:
        search = sized(self.search, self.generator, bool(self.scorer))
        self.__dict__["search"] = search  # frozen only once it is built
        if search.strategy == "rollouts" and not any(each.has_gate for each in self.scorer):
            raise ValueError('rollouts needs a gate: a scorer of kind "answer", or required = true')
        is_sampled = search.strategy != "enumerate" and not search.is_own
        name = "prompter" if self.prompter else "generator"
        is_greedy = is_sampled and not (self.prompter or self.generator).temperature
        if search.results > 1 and is_greedy:
            raise ValueError(f"at {name}.temperature 0, all of a row's results would be the same")
        if self.input.repeat > 1 and search.strategy == "enumerate":
            raise ValueError("enumerate lists the same completions each time: leave out --repeat")
        if self.input.repeat > 1 and is_greedy and search.strategy != "score":
            raise ValueError(f"at {name}.temperature 0, all of a row's repeats would be the same")
        return self

    @model_validator(mode="after")
    def _check_trace(self) -> Self:
        pair, strategy = self.generator.collaborate, self.search.strategy
        if pair and pair.trace and strategy in ("enumerate", "propose", "score"):
            raise ValueError(
                f"a trace is of results that the generator samples, and {strategy} has none: "
                "leave out generator.collaborate.trace"
            )
        return self

    @model_validator(mode="after")
    def _check_prompter(self) -> Self:
        if self.search.strategy != "propose":
            if self.prompter and not self.search.is_own:
                raise ValueError('[prompter] needs search.strategy = "propose"')
            return self
        if not self.prompter:
            raise ValueError('propose needs a [prompter], such as template = "Ask about {topic}."')
        if "template" not in self.input.model_fields_set:
            self.__dict__["input"] = self.input.model_copy(update={"template": "{candidate}"})
        if not any("candidate" in Template(each).names for each in self.input.templates):
            raise ValueError("propose needs {candidate} in input.template or input.system")
        return self


def _check_opening(section: str, prompt: PromptSettings, writer: GeneratorSettings) -> None:
    tags, start = writer.thinking, prompt.response_start
    if tags and prompt.template.rstrip().endswith(tags[0]):
        raise ValueError(f"{section}.template opens a thought: move {tags[0]} to response_start")
    may_open = writer.json_schema is not None and is_thinking(start, tags)
    if writer.grammar and start and not may_open:
        raise ValueError(
            f"a grammar cannot go on from {section}.response_start: with json_schema, it can "
            "only open a thought"
        )


SECTIONS |= {
    "generator": GeneratorSettings,
    "search": SearchSettings,
    "input": InputSettings,
    "scorer": QuestionsSettings,
    "local": LocalSettings,
    "limits": LimitSettings,
    "cluster": ClusterSettings,
    "metrics": MetricsSettings,
    "generator.launch": LaunchSettings,
    "generator.collaborate": CollaborateSettings,
}
