"""Which strategy searches a row, and its sizes."""

from typing import Literal

from pydantic import Field

from loomwork.orchestrator.settings.enumeration import EnumerateSettings
from loomwork.orchestrator.settings.section import Count


class SearchSettings(EnumerateSettings):
    """A size of 0 stands for one that was left unset; `Job` works those out."""

    strategy: Literal["weave", "best_of_n", "enumerate"] = "weave"
    budget: Count = 0
    round_budget: Count = 0
    n_expand: Count = 4
    beam_width: Count = 0
    max_lookahead: Count = 3
    temperature: float = Field(default=0.25, ge=0)
    results: Count = 1
    complete: bool = True
