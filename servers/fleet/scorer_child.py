"""The program that runs a Python scorer. It speaks JSON lines on the socket that is its stdout.

It gets the source and answers whether the function is async. After that it gets
`[number, prompt, response, row]` and answers `[number, score or the reason that there is none]`.
"""

import asyncio
import inspect
import json
import math
import os
import sys
import traceback
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import CodeType
from typing import Any, NoReturn

from loomwork.servers.fleet.process import MISTAKE_MARK

_MAX_REASON_CHARS = 400


class _Loader(SourceFileLoader):
    """Runs the text that was sent, under the path that it had. The file need not be here."""

    text: str

    def get_code(self, fullname: str) -> CodeType:
        return compile(self.text, self.path, "exec")


class _Finder(MetaPathFinder):
    def __init__(self, folder: Path, texts: dict[str, str]) -> None:
        self._folder = folder
        self._texts = texts

    def find_spec(self, fullname: str, *_: object, **__: object) -> ModuleSpec | None:
        stem = fullname.replace(".", "/")
        files = [file for file in (f"{stem}/__init__.py", f"{stem}.py") if file in self._texts]
        return self.spec(fullname, files[0]) if files else None

    def spec(self, name: str, file: str) -> ModuleSpec | None:
        loader = _Loader(name, str(self._folder / file))
        loader.text = self._texts[file]
        return spec_from_file_location(name, loader.path, loader=loader)


def _load(file: Path, name: str, texts: dict[str, str]) -> Callable[..., Any]:
    finder = _Finder(file.parent, texts)
    sys.meta_path.insert(0, finder)
    spec = finder.spec("__scorer__" if file.stem in sys.modules else file.stem, file.name)
    assert spec
    assert spec.loader
    module = sys.modules[spec.name] = module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except (Exception, SystemExit) as error:
        _refuse(f"loading {file} {_raised(error)}")
    function: Callable[..., Any] | None = getattr(module, name, None)
    if not callable(function):
        _refuse(f"{file} has no function {name}")
    try:
        inspect.signature(function).bind("", "", {})
    except TypeError:
        _refuse(f"{name} in {file} must take (prompt, response, row)")
    except ValueError:  # compiled code may have no signature
        pass
    return function


def _refuse(message: str) -> NoReturn:
    sys.exit(MISTAKE_MARK + message)


def _raised(error: BaseException) -> str:
    traceback.print_exception(error)
    return f"raised {type(error).__name__}: {error}"[:_MAX_REASON_CHARS]


def _outcome(value: Any) -> float | str:
    if hasattr(value, "__float__") and math.isfinite(score := float(value)):
        return score
    return f"returned {repr(value)[:_MAX_REASON_CHARS]}, which is not a finite number"


def main() -> None:
    requests, replies = os.fdopen(os.dup(1), "rb"), os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # what the function prints goes to the log
    file, name, texts = json.loads(requests.readline())
    function = _load(Path(file), name, texts)
    is_async = any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))
    print(json.dumps(is_async), file=replies)

    def answer(number: int, result: Callable[[], object]) -> None:
        try:
            outcome = _outcome(result())
        except BaseException as error:
            outcome = _raised(error)
        print(json.dumps([number, outcome]), file=replies)

    def call(arguments: list[object]) -> object:
        value = function(*arguments)
        return asyncio.run(value) if inspect.iscoroutine(value) else value

    async def answer_later(number: int, *arguments: object) -> None:
        result: Future[object] = Future()
        try:
            result.set_result(await function(*arguments))
        except BaseException as error:
            result.set_exception(error)
        answer(number, result.result)

    async def answer_together() -> None:
        async with asyncio.TaskGroup() as calls:
            while line := await asyncio.to_thread(requests.readline):
                calls.create_task(answer_later(*json.loads(line)))

    if is_async:
        asyncio.run(answer_together())
    else:  # outside any loop, so that a plain function may run one of its own
        for number, *arguments in map(json.loads, requests):
            answer(number, partial(call, arguments))


if __name__ == "__main__":
    main()
