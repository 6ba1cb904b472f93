"""A Python scorer's code, read once, so that every worker of a run has the same."""

import ast
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.util import decode_source
from pathlib import Path

from loomwork.clients.errors import JobError
from loomwork.orchestrator.hashing import digest
from loomwork.orchestrator.settings.python import PythonSettings


@dataclass(frozen=True)
class Source:
    settings: PythonSettings  # with the hash of the texts
    file: Path
    texts: dict[str, str]  # by path from the file's folder: the file, then what it imports there


def read_source(settings: PythonSettings) -> Source:
    file = settings.file
    texts: dict[str, str] = {}
    paths = [file]
    for path in paths:
        if (name := str(path.relative_to(file.parent))) not in texts:
            texts[name], tree = _parse(path)
            paths += _neighbours(tree, file.parent)
    source_hash = digest(*texts.values()).hex()
    if settings.source_hash not in (None, source_hash):
        raise JobError(
            f"{file}, or a module that it imports from its folder, has changed since this run "
            "began, and old and new scores would mix. Undo the change, or give a new --out"
        )
    return Source(settings.model_copy(update={"source_hash": source_hash}), file, texts)


def _parse(path: Path) -> tuple[str, ast.Module]:
    try:
        text = decode_source(path.read_bytes())
        return text, ast.parse(text, path.name)
    except OSError as error:
        raise JobError(f"cannot read the scorer {path}: {error.strerror}") from None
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
