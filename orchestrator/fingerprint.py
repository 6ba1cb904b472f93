"""Knows a function that was passed in Python by what it does, so that a resume can tell a change.

It is the function's code, that of the functions in its module that it names, and the constants
that they name. Lists, mappings and whatever the code assigns to are state, and are left out.
"""

import dis
import inspect
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from types import CodeType, FunctionType, MethodType
from typing import Any

from loomwork.orchestrator.hashing import digest

_ASSIGNMENTS = ("STORE_GLOBAL", "STORE_DEREF", "STORE_ATTR")


def fingerprint(function: Callable[..., Any]) -> str:
    return digest(list(_parts(function, set()))).hex()


def _parts(function: Any, seen: set[object]) -> Iterator[object]:
    function = inspect.unwrap(function)
    if isinstance(function, partial):
        yield from map(_constant, (*function.args, *sorted(function.keywords.items())))
        yield from _parts(function.func, seen)
        return
    values: dict[str, Any] = {}
    if not isinstance(function, FunctionType):
        method = function if isinstance(function, MethodType) else function.__call__
        values |= getattr(getattr(method, "__self__", None), "__dict__", {})
        function = inspect.unwrap(getattr(method, "__func__", method))
    if not isinstance(function, FunctionType) or function in seen:  # compiled code, or recursion
        return
    seen.add(function)
    codes = list(_nested(function.__code__))
    names = {name for code in codes for name in code.co_names}
    values |= {name: function.__globals__[name] for name in names & function.__globals__.keys()}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # not yet assigned
            values[name] = cell.cell_contents
    defaults = (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())
    yield from map(_constant, defaults)
    for code in codes:
        yield code.co_code, code.co_names, list(map(_constant, code.co_consts))
        for step in dis.get_instructions(code):
            if step.opname in _ASSIGNMENTS:
                values.pop(step.argval, None)
    for _, value in sorted(values.items()):
        if isinstance(value, FunctionType) and value.__module__ == function.__module__:
            yield from _parts(value, seen)
        elif text := _constant(value):
            yield text


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _nested(inner)


def _constant(value: object) -> str:
    """Empty for what can change."""
    if isinstance(value, tuple | frozenset):
        texts = map(_constant, value)
        return repr(sorted(texts) if isinstance(value, frozenset) else list(texts))
    return repr(value) if isinstance(value, str | bytes | int | float | None) else ""
