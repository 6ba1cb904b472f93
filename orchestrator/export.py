"""Writes what run folders hold to a file of the user's."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import msgspec

from loomwork.clients.errors import JobError
from loomwork.orchestrator.store import layout
from loomwork.orchestrator.store.reader import read_undecoded_traces


def export_traces(folders: Sequence[Path], to: Path) -> int:
    """One JSON line for each result. Returns their number."""
    count = 0
    with replacing(to) as file:
        for trace in traces_in(folders):
            file.write(msgspec.json.encode(trace) + b"\n")
            count += 1
    return count


def traces_in(folders: Sequence[Path]) -> Iterator[dict[str, Any]]:
    """With `tokens` left as JSON. A folder that is named twice is read once."""
    for folder in {each.resolve(): each for each in folders}.values():
        trace = None
        for trace in read_undecoded_traces(folder):
            yield {"run": str(folder)} | trace
        if trace is None:
            raise JobError(
                f"{folder} has no traces: they come from the finished rows that a pair wrote "
                "with trace = true"
            )


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """The file appears whole, or stays as it was. A pipe or a device is simply written to."""
    if layout.belongs_to_a_run(path):
        raise JobError(f"{path} is a run's own file; give another --to")
    try:
        if path.exists() and not path.is_file():
            with path.open("wb") as file:
                yield file
            return
        target = path.resolve()
        partial = target.with_name(f".{target.name}.{os.getpid()}")
        try:
            with partial.open("wb") as file:
                yield file
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise JobError(f"cannot write {path}: {error.strerror}") from None
