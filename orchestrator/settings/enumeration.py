"""The part of `[search]` that only enumerate reads."""

from pydantic import Field

from loomwork.orchestrator.settings.section import Count, Section

NODES_PER_RESULT = 64  # the budget when it is left unset


class EnumerateSettings(Section):
    min_probability: float = Field(default=1e-4, ge=0, le=1)
    frontier: Count = 2048
