"""A user's code, read once, so that a run and all its resumes and workers have the same."""

import ast
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.util import decode_source
from pathlib import Path

from loomwork.clients.errors import JobError
from loomwork.orchestrator.hashing import digest


@dataclass(frozen=True)
class Source:
    file: Path
    name: str  # of the function
    texts: dict[str, str]  # by path from the file's folder: the file, then what it imports there
    hash: str


def read_source(function: str, expected_hash: str | None) -> Source:
    """`function` is written as "file.py:name"."""
    given, _, function_name = function.rpartition(":")
    file = Path(given).expanduser().absolute()
    texts: dict[str, str] = {}
    paths = [file]
    for path in paths:
        if (name := str(path.relative_to(file.parent))) not in texts:
            texts[name], tree = _parse(path)
            paths += _neighbours(tree, file.parent)
    source_hash = digest(*texts.values()).hex()
    if expected_hash not in (None, source_hash):
        raise JobError(
            f"{file}, or a module that it imports from its folder, has changed since this run "
            "began, and old and new results would mix. Undo the change, or give a new --out"
        )
    return Source(file, function_name, texts, source_hash)


def _parse(path: Path) -> tuple[str, ast.Module]:
    try:
        text = decode_source(path.read_bytes())
        return text, ast.parse(text, path.name)
    except OSError as error:
        raise JobError(f"cannot read {path}: {error.strerror}") from None
    except (SyntaxError, ValueError) as error:
        raise JobError(f"{path} is not valid Python: {error}") from None


def _neighbours(tree: ast.Module, folder: Path) -> Iterator[Path]:
    modules = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            modules += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            modules.append(node.module)
    for name in (module.partition(".")[0] for module in modules):
        if (folder / name / "__init__.py").is_file():
            yield from sorted((folder / name).rglob("*.py"))
        elif (folder / f"{name}.py").is_file():
            yield folder / f"{name}.py"
