"""Loads a user's strategy from a file, and keeps its faults to the row that they happen in."""

import importlib
import inspect
import sys
import traceback
from contextlib import suppress
from pathlib import Path
from types import ModuleType

import msgspec

from loomwork.clients.errors import JobError, LoomworkError, RowError
from loomwork.orchestrator.context import Context
from loomwork.orchestrator.journal import Diverged
from loomwork.orchestrator.source import Source
from loomwork.orchestrator.strategies import Strategy
from loomwork.orchestrator.tree import Node

# What earlier strategies have put within reach of `import`.
_folders: list[Path] = []
_neighbours: set[str] = set()


def load_strategy(source: Source) -> Strategy:
    file, name = source.file, source.name
    module = ModuleType(f"loomwork_strategy_{source.hash}")
    module.__file__, sys.modules[module.__name__] = str(file), module
    _offer_neighbours(source)
    try:
        exec(compile(source.texts[file.name], file, "exec"), vars(module))
    except (Exception, SystemExit) as error:
        raise JobError(f"loading the strategy {_raised(error, source)}") from error
    function = getattr(module, name, None)
    if not inspect.iscoroutinefunction(function):
        raise JobError(f"{file} needs to have `async def {name}(context)`")
    try:
        inspect.signature(function).bind(None)
    except TypeError:
        raise JobError(f"{name} in {file} must take one argument, the context") from None

    async def strategy(context: Context) -> list[Node]:
        try:
            chosen = await function(context)
        except (LoomworkError, Diverged):
            raise
        except (Exception, SystemExit) as error:
            raise RowError(f"the strategy {_raised(error, source)}") from error
        is_list = chosen and isinstance(chosen, list | tuple)
        if not (is_list and all(isinstance(node, Node) for node in chosen)):
            raise RowError(f"the strategy {name} must return a list of one node or more")
        try:
            msgspec.json.encode([context.details, *(node.details for node in context.nodes)])
        except (TypeError, ValueError, RecursionError) as error:
            raise RowError(f"the details of the strategy {name} are not JSON: {error}") from None
        return list(dict.fromkeys(chosen))

    return strategy


def _offer_neighbours(source: Source) -> None:
    """In place of an earlier run's in this process, which may be stale or another folder's."""
    for folder in _folders:
        with suppress(ValueError):
            sys.path.remove(str(folder))
    _folders.clear()
    if str(source.file.parent) not in sys.path:
        _folders.append(source.file.parent)
        sys.path.append(str(source.file.parent))  # last, so that its files shadow nothing
    for name, module in list(sys.modules.items()):
        if inspect.ismodule(module) and vars(module).get("__file__") in _neighbours:
            del sys.modules[name]
    _neighbours.update(str(source.file.parent / path) for path in list(source.texts)[1:])
    importlib.invalidate_caches()


def _raised(error: BaseException, source: Source) -> str:
    frames = traceback.extract_tb(error.__traceback__)
    lines = [frame.lineno for frame in frames if frame.filename == str(source.file)]
    place = f"{source.file.name}, line {lines[-1]}" if lines else source.file.name
    return f"raised {type(error).__name__}: {error} ({place})"
