"""A job's settings. `docs/jobs.md` says what each one means."""

import math
from typing import Annotated, Self

from pydantic import AfterValidator, Field, model_validator

from loomwork.orchestrator.settings.enumeration import NODES_PER_RESULT
from loomwork.orchestrator.settings.launch import LaunchSettings
from loomwork.orchestrator.settings.models import GeneratorSettings, ModelSettings
from loomwork.orchestrator.settings.operation import ClusterSettings, LimitSettings, MetricsSettings
from loomwork.orchestrator.settings.questions import QuestionsSettings
from loomwork.orchestrator.settings.scorers import ScorerSettings
from loomwork.orchestrator.settings.search import SearchSettings
from loomwork.orchestrator.settings.section import SECTIONS, Chat, Count, Section, Text
from loomwork.orchestrator.shards import Shard

_DEFAULT_SAMPLES = 8


class InputSettings(Section):
    template: Text = "{prompt}"
    chat: Chat = "auto"
    response_start: str = ""
    shard: Annotated[str, AfterValidator(lambda text: str(Shard.parse(text)))] = "0/1"


class LocalSettings(Section):
    cache_gib: float | None = Field(default=None, gt=0)
    replicas: Count = 1
    gpus: int | None = Field(default=None, ge=0)


class Job(Section):
    seed: int = Field(default=0, ge=-(2**63), lt=2**63)
    input: InputSettings = InputSettings()
    generator: GeneratorSettings = GeneratorSettings()
    scorer: list[ScorerSettings] = []
    search: SearchSettings = SearchSettings()
    local: LocalSettings = LocalSettings()
    limits: LimitSettings = LimitSettings()
    cluster: ClusterSettings = ClusterSettings()
    metrics: MetricsSettings = MetricsSettings()

    @model_validator(mode="after")
    def _check_launches(self) -> Self:
        scorers = {f"scorer.{i}": scorer for i, scorer in enumerate(self.scorer)}
        for name, role in {"generator": self.generator, **scorers}.items():
            if isinstance(role, ModelSettings) and role.launch:
                if role.servers:
                    raise ValueError(f"{name} has both launch and servers; keep one of them")
                if not role.model:
                    raise ValueError(f"{name}.launch needs {name}.model")
        return self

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
        elif search.strategy == "enumerate":
            budget = search.results * NODES_PER_RESULT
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
}
