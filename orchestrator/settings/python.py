"""The settings of a scorer that is a user's function."""

from collections.abc import Callable
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field, model_validator

from loomwork.orchestrator.fingerprint import fingerprint
from loomwork.orchestrator.settings.gate import BaseScorerSettings
from loomwork.orchestrator.settings.section import Count, Text


def _check_function(function: str) -> str:
    file, _, name = function.rpartition(":")
    if not file or not name.isidentifier():
        raise ValueError('must be a file and a name in it, as in "score.py:brevity"')
    return function


FunctionName = Annotated[str, AfterValidator(_check_function)]


class PythonSettings(BaseScorerSettings):
    kind: Literal["python"]
    function: FunctionName
    timeout_seconds: float = Field(default=60.0, gt=0)
    workers: Count = 2
    gpus: int = Field(default=0, ge=0)
    concurrency: Count = 32
    source_hash: Text | None = None
    # A function that was passed itself. A run folder keeps only its name and hash.
    passed: Callable[..., Any] | None = Field(default=None, exclude=True)

    @model_validator(mode="before")
    @classmethod
    def _name_passed(cls, data: Any) -> Any:
        if not (isinstance(data, dict) and callable(function := data.get("function"))):
            return data
        named = getattr(function, "func", function)  # of a partial
        name = str(getattr(named, "__name__", type(named).__name__)).strip("<>")
        return data | {
            "kind": "python",
            "function": f"<passed>:{name if name.isidentifier() else 'function'}",
            "passed": function,
            "source_hash": data.get("source_hash") or fingerprint(function),
        }

    @property
    def name(self) -> str:
        return self.function.rpartition(":")[2]
