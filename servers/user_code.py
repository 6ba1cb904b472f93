"""Loads a user's function from the text that a run has read, in a process of ours."""

import inspect
import sys
import traceback
from collections.abc import Callable
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import CodeType
from typing import Any

from loomwork.clients.errors import JobError

MAX_REASON_CHARS = 400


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


def load_function(
    file: Path, name: str, texts: dict[str, str], parameters: tuple[str, ...]
) -> Callable[..., Any]:
    """The first three are those of a `Source`."""
    finder = _Finder(file.parent, texts)
    sys.meta_path.insert(0, finder)
    spec = finder.spec("__user_code__" if file.stem in sys.modules else file.stem, file.name)
    assert spec
    assert spec.loader
    module = sys.modules[spec.name] = module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except (Exception, SystemExit) as error:
        raise JobError(f"loading {file} {raised(error)}") from None
    function: Callable[..., Any] | None = getattr(module, name, None)
    if not callable(function):
        raise JobError(f"{file} has no function {name}")
    check_signature(function, f"{name} in {file}", parameters)
    return function


def check_signature(function: Callable[..., Any], name: str, parameters: tuple[str, ...]) -> None:
    try:
        inspect.signature(function).bind(*parameters)
    except TypeError:
        raise JobError(f"{name} must take ({', '.join(parameters)})") from None
    except ValueError:  # compiled code may have no signature
        pass


def refuse_clashes(file: Path, texts: dict[str, str]) -> None:
    """For a process that has other work: an import would find another module of the same name."""
    finders = [each for each in sys.meta_path if isinstance(each, _Finder)]
    for neighbour in texts.keys() - {file.name}:
        name = neighbour.removesuffix(".py").removesuffix("/__init__").replace("/", ".")
        specs = [finder.find_spec(name) for finder in finders]
        specs.append(getattr(sys.modules.get(name), "__spec__", None))
        if any(spec and spec.origin != str(file.parent / neighbour) for spec in specs):
            raise JobError(
                f"{file} imports {neighbour} from its folder, but the model's process has another "
                f"module called {name}: rename yours"
            )


def raised(error: BaseException) -> str:
    """The traceback goes to the log."""
    traceback.print_exception(error)
    return describe_error(error)


def describe_error(error: BaseException) -> str:
    return f"raised {type(error).__name__}: {error}"[:MAX_REASON_CHARS]
