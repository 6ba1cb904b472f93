"""The files of a run folder, and the lock that gives it one writer."""

import asyncio
import fcntl
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import IO

from loomwork.clients.errors import JobError

DATABASE = "run.sqlite"
RESULTS = "results.jsonl"
LOCK = "run.lock"
LOG = "run.log"
MODEL_LOG = "model.log"

# `is_running`, or a run that is just stopping, must not turn a new run away.
_LOCK_ATTEMPTS = 150
_LOCK_DELAY_SECONDS = 0.02


def process_log(model_log: Path, process: str) -> Path:
    """The log of a process other than the first local one."""
    return model_log.with_stem(f"{model_log.stem}-{process.replace(' ', '-')}")


def belongs_to_a_run(path: Path) -> bool:
    path = path.resolve()
    return (
        path.name in (DATABASE, RESULTS, LOCK, LOG, MODEL_LOG) and (path.parent / DATABASE).exists()
    )


@asynccontextmanager
async def claim(folder: Path) -> AsyncIterator[None]:
    """Make the folder if need be, and lock it. The kernel frees the lock when its holder dies."""
    with _open_lock(folder) as lock:
        for _ in range(_LOCK_ATTEMPTS):
            if _try_lock(lock, fcntl.LOCK_EX):
                break
            await asyncio.sleep(_LOCK_DELAY_SECONDS)
        else:
            raise JobError(f"another run is using {folder}")
        yield


def _open_lock(folder: Path) -> IO[bytes]:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if not (folder / DATABASE).exists():
            for name in (RESULTS, LOG, MODEL_LOG):
                if (folder / name).exists():
                    raise JobError(f"{folder} has a {name} but is not a run; give another --out")
        return (folder / LOCK).open("ab")
    except OSError as error:
        raise JobError(f"cannot use {folder} as a run folder: {error.strerror}") from error


def is_running(folder: Path) -> bool:
    try:
        with (folder / LOCK).open("rb") as lock:
            return not _try_lock(lock, fcntl.LOCK_SH)
    except FileNotFoundError:
        return False


def _try_lock(file: IO[bytes], mode: int) -> bool:
    try:
        fcntl.flock(file, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
