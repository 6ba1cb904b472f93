"""The part of `[search]` that only enumerate reads."""

from pydantic import Field

from loomwork.orchestrator.settings.section import Count, Section

NODES_PER_RESULT = 64  # the budget when it is left unset
# How many next tokens are asked for. There are few sizes, since only like requests share a batch.
LIST_SIZES = (20, 100, 500, 2500)


class EnumerateSettings(Section):
    min_probability: float = Field(default=1e-4, ge=0, le=1)
    frontier: Count = 2048
    batch: Count = 256
