"""The files of a run folder, and the care that no others are written over."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from loomwork.clients.errors import JobError, RunStopped

DATABASE = "run.sqlite"
RESULTS = "results.jsonl"
LOCK = "run.lock"
LOG = "run.log"
MODEL_LOG = "model.log"


def process_log(model_log: Path, process: str) -> Path:
    """The log of a process other than the first local one."""
    return model_log.with_stem(f"{model_log.stem}-{process.replace(' ', '-')}")


def belongs_to_a_run(path: Path) -> bool:
    path = path.resolve()
    return (
        path.name in (DATABASE, RESULTS, LOCK, LOG, MODEL_LOG) and (path.parent / DATABASE).exists()
    )


@contextmanager
def making(folder: Path) -> Iterator[None]:
    """For the first steps in a folder, which is made if need be."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        names = (RESULTS, LOG, MODEL_LOG, f"{DATABASE}-journal", process_log(Path(MODEL_LOG), "*"))
        for path in (path for name in names for path in folder.glob(str(name))):
            refuse_unless_a_run(folder, path)
        yield
    except OSError as error:
        kind = RunStopped if error.errno in (errno.ENOSPC, errno.EDQUOT) else JobError
        raise kind(f"cannot use {folder} as a run folder: {error.strerror}") from error


def refuse_unless_a_run(folder: Path, found: Path) -> None:
    if not (folder / DATABASE).exists():
        raise JobError(f"{folder} has a {found.name} but is not a run; give another --out")
