"""How a scorer's function is called, in a worker or in the user's own process."""

import asyncio
import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any

from loomwork.clients.errors import RowError
from loomwork.servers.user_code import MAX_REASON_CHARS

PARAMETERS = ("prompt", "response", "row")


def is_async(function: Callable[..., Any]) -> bool:
    return any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))


def call_plainly(function: Callable[..., Any], arguments: Sequence[object]) -> object:
    """Outside any loop, so that the function may run one of its own."""
    value = function(*arguments)
    return asyncio.run(value) if inspect.iscoroutine(value) else value


def outcome_of(value: Any) -> float | str:
    """The score, or the reason that there is none."""
    if hasattr(value, "__float__") and math.isfinite(score := float(value)):
        return score
    return f"returned {repr(value)[:MAX_REASON_CHARS]}, which is not a finite number"


def overrun(seconds: float) -> str:
    return f"took longer than timeout_seconds ({seconds:g})"


def failure(name: str, reason: str) -> RowError:
    return RowError(f"the scorer {name} {reason}")
