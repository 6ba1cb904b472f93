"""How a job's own vLLM replicas are started."""

from loomwork.orchestrator.settings.section import Count, Section


class LaunchSettings(Section):
    replicas: Count = 1
