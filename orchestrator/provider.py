"""What a run asks to have started for it. The front door supplies the provider."""

from collections.abc import Mapping
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from loomwork.orchestrator.hosting import Hosting
from loomwork.orchestrator.scorers.python import Function, ScoreFunction
from loomwork.orchestrator.settings.models import ModelSettings
from loomwork.orchestrator.settings.python import PythonSettings


@dataclass(frozen=True)
class Order:
    launches: Mapping[str, ModelSettings]  # by the name of the role
    local: Hosting
    functions: Mapping[int, Function]  # by the number of the scorer
    passed: Mapping[int, PythonSettings]  # likewise, the functions that run in this process


@dataclass(frozen=True)
class Started:
    """A URL holds for the whole run, wherever its server is restarted."""

    launches: dict[str, list[str]] = field(default_factory=dict)
    local_urls: list[str] = field(default_factory=list)
    functions: dict[int, ScoreFunction] = field(default_factory=dict)


class LocalProvider(Protocol):
    async def default_model(self) -> str: ...

    def start(self, order: Order, log_file: Path) -> AbstractAsyncContextManager[Started]:
        """Yield once all is ready. What cannot be kept running fails the block."""
