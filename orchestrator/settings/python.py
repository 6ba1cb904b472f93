"""The settings of a scorer that is a user's function."""

from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from loomwork.orchestrator.settings.section import Count, Section, Text


def _check_function(function: str) -> str:
    file, _, name = function.rpartition(":")
    if not file or not name.isidentifier():
        raise ValueError('must be a file and a name in it, as in "score.py:brevity"')
    return function


FunctionName = Annotated[str, AfterValidator(_check_function)]


class PythonSettings(Section):
    kind: Literal["python"]
    weight: float = 1.0
    function: FunctionName
    timeout_seconds: float = Field(default=60.0, gt=0)
    workers: Count = 2
    gpus: int = Field(default=0, ge=0)
    concurrency: Count = 32
    source_hash: Text | None = None

    @property
    def name(self) -> str:
        return self.function.rpartition(":")[2]
