"""Where a run works, what it may spend and how it is watched. None of it changes a result."""

from pydantic import Field

from loomwork.orchestrator.settings.section import Count, Section, Text


class ClusterSettings(Section):
    ray: Text | None = None
    server_cpus: Count | None = None
    wait_seconds: float = Field(default=120.0, gt=0)


class LimitSettings(Section):
    tokens: Count | None = None
    cost: float | None = Field(default=None, gt=0)


class MetricsSettings(Section):
    port: int | None = Field(default=None, ge=0, le=65535)
    host: Text = "127.0.0.1"
