"""Writes a file of the user's."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from loomwork.clients.errors import JobError
from loomwork.orchestrator.store import layout

STDOUT = Path("-")


def is_stream(path: Path) -> bool:
    return path in (STDOUT, Path("/dev/stdout")) or (path.exists() and not path.is_file())


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """The file appears whole, or stays as it was. A pipe or a device is simply written to."""
    if layout.belongs_to_a_run(path):
        raise JobError(f"{path} is a run's own file; give another --to")
    try:
        if is_stream(path):
            where = sys.stdout.fileno() if path == STDOUT else path
            with open(where, "ab", closefd=path != STDOUT) as file:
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
    except BrokenPipeError:  # the reader has seen enough
        raise
    except OSError as error:
        raise JobError(f"cannot write {path}: {error.strerror}") from None
