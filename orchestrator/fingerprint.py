"""Knows a function that was passed in Python by what it does, so that a resume can tell a change.

It is the function's code, that of its own methods and of the functions in its module that it names,
and the constants that they name. Lists, mappings and whatever they assign to are left out as state.
"""

import dis
import inspect
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from types import CodeType, FunctionType, MethodType
from typing import Any

from loomwork.orchestrator.hashing import digest

_ASSIGNMENTS = ("STORE_GLOBAL", "STORE_DEREF", "STORE_ATTR")


def fingerprint(function: Callable[..., Any]) -> str:
    walk = _Walk()
    walk.visit(function)
    constants = [text for name, text in walk.constants if text and name not in walk.assigned]
    return digest(walk.codes, constants).hex()


class _Walk:
    def __init__(self) -> None:
        self.codes: list[object] = []
        self.constants: list[tuple[str, str]] = []  # by name, if they have one
        self.assigned: set[str] = set()
        self._seen: set[FunctionType] = set()

    def visit(self, function: Any, owner: object = None) -> None:
        if isinstance(function, partial):
            self._add(("", each) for each in (*function.args, *sorted(function.keywords.items())))
            self.visit(function.func)
        elif isinstance(function, MethodType):
            self.visit(function.__func__, function.__self__)
        elif wrapped := getattr(function, "__wrapped__", None):
            self.visit(wrapped, owner)
            home = getattr(inspect.unwrap(function), "__globals__", None)
            if isinstance(function, FunctionType) and function.__globals__ is home:
                self._read(function, owner)  # a decorator of the user's, and not of a library
        elif isinstance(function, FunctionType):
            self._read(function, owner)
        elif isinstance(function.__call__, MethodType):  # anything else is compiled code
            self.visit(function.__call__)

    def _read(self, function: FunctionType, owner: object) -> None:
        if function in self._seen:
            return
        self._seen.add(function)
        codes = list(_nested(function.__code__))
        for code in codes:
            self.codes.append((code.co_code, code.co_names, list(map(_constant, code.co_consts))))
            steps = dis.get_instructions(code)
            self.assigned.update(step.argval for step in steps if step.opname in _ASSIGNMENTS)
        defaults = (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())
        self._add(("", each) for each in defaults)
        names = sorted({name for code in codes for name in code.co_names})
        values = [
            (name, function.__globals__[name]) for name in names if name in function.__globals__
        ]
        for name, cell in zip(
            function.__code__.co_freevars, function.__closure__ or (), strict=True
        ):
            with suppress(ValueError):  # not yet assigned
                values.append((name, cell.cell_contents))
        if owner is not None:
            values += sorted(getattr(owner, "__dict__", {}).items())
            values += [(name, inspect.getattr_static(owner, name, [])) for name in names]
        self._add(values)
        for _, value in values:
            if isinstance(value, staticmethod | classmethod):
                value = value.__func__
            if inspect.isroutine(value) and getattr(value, "__module__", "") == function.__module__:
                self.visit(value, owner)

    def _add(self, values: Iterable[tuple[str, object]]) -> None:
        self.constants += [(name, _constant(value)) for name, value in values]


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
    if isinstance(value, re.Pattern):  # whose repr is cut short
        return repr((value.pattern, value.flags))
    return repr(value) if isinstance(value, str | bytes | int | float | None) else ""
