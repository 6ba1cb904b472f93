"""Enumerate's part of `[search]`, and the sizes of lists of next tokens."""

from pydantic import Field

from loomwork.orchestrator.settings.section import Count, Section

# How many next tokens are asked for. There are few sizes, since only like requests share a batch.
LIST_SIZES = (20, 100, 500, 2500)


class EnumerateSettings(Section):
    min_probability: float = Field(default=1e-4, ge=0, le=1)
    frontier: Count = 2048
    batch: Count = 256
