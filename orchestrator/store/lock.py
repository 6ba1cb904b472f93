"""Gives a run folder one writer, also where it is shared between machines.

On one machine the kernel's lock decides, and is freed when its holder dies. Between machines it
cannot be trusted: a file system may keep locks to each client, or keep a dead client's for ever.
So the holder also rewrites the file every few seconds, and another machine goes by that.
"""

import asyncio
import fcntl
import os
import socket
import threading
import time
import uuid
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import msgspec

from loomwork.clients.errors import JobError, RunStopped
from loomwork.clients.log import log
from loomwork.orchestrator.store import layout

_BEAT_SECONDS = 2.0
_SILENT_SECONDS = 30.0  # after which a holder on another machine counts as dead
_STOPPING_SECONDS = 3.0  # `is_running`, or a run that is just stopping, must not turn one away
_LOOK_SECONDS = 0.02
_NOTE_BYTES = 512  # always, so that a note is replaced in one write, also on a full disk
_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")


class _Note(msgspec.Struct):
    run: str
    kernel: str
    host: str
    time: float
    is_held: bool = True

    @property
    def is_held_elsewhere(self) -> bool:
        return self.is_held and self.kernel != _kernel()


class Lock:
    def __init__(self, folder: Path) -> None:
        self.was_broken = False  # the kernel's lock had outlived a holder on another machine
        self._folder = folder
        self._path = folder / layout.LOCK
        self._note = _Note(uuid.uuid4().hex, _kernel(), socket.gethostname(), 0.0)
        self._file = self._open()
        self._is_ending = threading.Event()

    @asynccontextmanager
    async def held(self) -> AsyncIterator[None]:
        try:
            with layout.making(self._folder):
                await self._acquire()
            (beats := threading.Thread(target=self._keep_beating, daemon=True)).start()
            try:
                yield
            finally:
                self._is_ending.set()
                beats.join()
        finally:
            os.close(self._file)

    def check(self) -> None:
        """A run that was paused or cut off for long must write nothing once another has begun."""
        note = _read(self._path)
        if note and note.run != self._note.run:
            raise RunStopped(f"a run on {note.host} has taken over {self._folder}")

    async def _acquire(self) -> None:
        has_lock = await self._wait_for_kernel()
        if (note := _read(self._path)) and note.is_held_elsewhere:
            await self._wait_for_silence(note)
            if not _try_lock(self._file, fcntl.LOCK_EX):
                self._path.unlink()
                os.close(self._file)
                self._file, self.was_broken = self._open(), True
            has_lock = _try_lock(self._file, fcntl.LOCK_EX)
        if not has_lock:
            raise self._in_use(note)
        self._write()

    async def _wait_for_kernel(self) -> bool:
        deadline = time.monotonic() + _STOPPING_SECONDS
        while not (has_lock := _try_lock(self._file, fcntl.LOCK_EX)):
            if time.monotonic() > deadline:
                break
            await asyncio.sleep(_LOOK_SECONDS)
        return has_lock

    async def _wait_for_silence(self, note: _Note) -> None:
        """By our own clock, since those of two machines need not agree."""
        log.info("seeing whether the folder's last run is alive", host=note.host)
        deadline = time.monotonic() + _SILENT_SECONDS
        while time.monotonic() < deadline:
            await asyncio.sleep(_BEAT_SECONDS / 4)
            if (latest := _read(self._path)) and latest != note:
                if latest.is_held:
                    raise self._in_use(latest)
                return

    def _keep_beating(self) -> None:
        """On a thread, so that nothing that holds up the run makes it look dead."""
        with suppress(RunStopped):
            while not self._is_ending.wait(_BEAT_SECONDS):
                self._renew()
            self._note.is_held = False
            self._renew()

    def _renew(self) -> None:
        with suppress(OSError):
            self.check()
            self._write()

    def _write(self) -> None:
        self._note.time = time.time()
        os.pwrite(self._file, msgspec.json.encode(self._note).ljust(_NOTE_BYTES), 0)
        os.fdatasync(self._file)

    def _open(self) -> int:
        return os.open(self._path, os.O_RDWR | os.O_CREAT, 0o666)

    def _in_use(self, note: _Note | None) -> JobError:
        where = f", on {note.host}" if note else ""
        return JobError(f"another run is using {self._folder}{where}")


@asynccontextmanager
async def claim(folder: Path) -> AsyncIterator[Lock]:
    """Make the folder if need be, and lock it."""
    with layout.making(folder):
        path = folder / layout.LOCK
        if path.exists() and path.stat().st_size and not _read(path):
            layout.refuse_unless_a_run(folder, path)
        lock = Lock(folder)
    async with lock.held():
        yield lock


def is_running(folder: Path) -> bool:
    path = folder / layout.LOCK
    if (note := _read(path)) and note.is_held_elsewhere:
        return time.time() - note.time < _SILENT_SECONDS
    try:
        with path.open("rb") as file:
            return not _try_lock(file.fileno(), fcntl.LOCK_SH)
    except FileNotFoundError:
        return False


def _kernel() -> str:
    """Containers on one machine have names of their own, and share its locks."""
    return _BOOT_ID.read_text().strip() if _BOOT_ID.exists() else socket.gethostname()


def _read(path: Path) -> _Note | None:
    """Opened anew, since only that makes a network file system show what others wrote."""
    try:
        with path.open("rb") as file:
            return msgspec.json.decode(file.read(_NOTE_BYTES), type=_Note)
    except (FileNotFoundError, msgspec.DecodeError):
        return None


def _try_lock(file: int, mode: int) -> bool:
    try:
        fcntl.flock(file, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
