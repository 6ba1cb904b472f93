"""A process and all that it starts, which end when their owner does, however that ends."""

import asyncio
import os
import shutil
import signal
import sys
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

from loomwork.clients.errors import JobError, LoomworkError

# After this, at the end of its output, a program of ours says what is wrong with the job.
MISTAKE_MARK = "loomwork cannot start: "
# It names the descriptor of a file without a name, for what is too long or private for a command.
INPUT_VARIABLE = "LOOMWORK_INPUT_FD"

# A watcher joins the process group and waits for the end of a pipe that only the owner holds.
_TETHER = """
grace=$1; shift
exec 3<&0 </dev/null
(
  trap '' TERM
  read -r _ <&3
  kill -s TERM 0
  while [ $((grace -= 1)) -ge 0 ] && kill -0 $$; do sleep 1; done
  kill -s KILL 0
) >/dev/null 2>&1 &
exec "$@" 3<&-
"""
_KILL_SECONDS = 30.0
_TAIL_BYTES = 2**16
_TAIL_LINES = 20
_MAX_READ_BYTES = 2**22


class Ended(LoomworkError):
    """A process is gone. The message completes a sentence that begins with its name."""

    def __init__(self, cause: str, tail: str = "", is_own_fault: bool = False) -> None:
        super().__init__(cause)
        self.tail = tail
        self.is_own_fault = is_own_fault


def python_module(module: str) -> list[str]:
    # -P keeps the working directory, with whatever modules the user has there, off the path.
    return [sys.executable, "-P", "-m", module]


class Process:
    """Built and used on the node where it runs. Its coroutines may be called from another.

    `env` is laid over the node's environment, and None there removes a variable.
    """

    def __init__(self, env: Mapping[str, str | None], log_file: Path | None) -> None:
        self._env = {k: v for k, v in {**os.environ, **env}.items() if v is not None}
        self._held = ExitStack()
        self._log = self._held.enter_context(
            log_file.open("a+b") if log_file else tempfile.TemporaryFile("a+b")  # noqa: SIM115
        )
        self._log_start = self._log_read = self._log.tell()
        self._process: asyncio.subprocess.Process | None = None
        self._grace_seconds = 0

    async def start(self) -> None:
        """Return once it is ready for work."""
        raise NotImplementedError

    async def watch(self) -> None:
        """Raise `Ended` when it does."""
        assert self._process
        status = await self._process.wait()
        _, mark, mistake = self._output().rpartition(MISTAKE_MARK)
        if mark:
            raise JobError(mistake.strip())
        if status == -signal.SIGKILL:
            raise Ended("was killed (out of memory?)", self._tail())
        raise Ended(f"ended with status {status}", self._tail(), is_own_fault=True)

    async def new_output(self) -> bytes:
        output = os.pread(self._log.fileno(), _MAX_READ_BYTES, self._log_read)
        self._log_read += len(output)
        return output

    async def stop(self) -> None:
        with self._held:
            if process := self._process:
                try:
                    if self._grace_seconds:
                        self._signal(process.pid, signal.SIGTERM)
                        with suppress(TimeoutError):
                            await asyncio.wait_for(process.wait(), self._grace_seconds)
                finally:
                    self._signal(process.pid, signal.SIGKILL)
                    with suppress(TimeoutError):  # it may be stuck in a driver
                        await asyncio.wait_for(process.wait(), _KILL_SECONDS)

    async def _spawn(
        self,
        command: Sequence[str],
        grace_seconds: int = 0,
        stdout: int | None = None,
        input: bytes = b"",
    ) -> None:
        """It gets `grace_seconds` to end by itself after SIGTERM."""
        watched, held = os.pipe()
        self._held.callback(os.close, held)
        self._grace_seconds = grace_seconds
        inherited = [self._offer(input)] if input else []
        try:
            program = self._find(command[0])
            self._process = await asyncio.create_subprocess_exec(
                *("/bin/sh", "-c", _TETHER, "loomwork", str(grace_seconds), program, *command[1:]),
                stdin=watched,
                stdout=self._log if stdout is None else stdout,
                stderr=self._log,
                env=self._env,
                pass_fds=inherited,
                start_new_session=True,  # Ctrl-C goes to the run, which stops things in order
            )
        finally:
            os.close(watched)

    def _offer(self, input: bytes) -> int:
        file = self._held.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        file.write(input)
        file.seek(0)
        self._env[INPUT_VARIABLE] = str(file.fileno())
        return file.fileno()

    def _find(self, program: str) -> str:
        """Its folder joins the path, as it would in its own activated environment."""
        path = self._env.get("PATH", os.defpath)
        search = f"{Path(sys.executable).parent}{os.pathsep}{path}"
        if not (found := shutil.which(Path(program).expanduser(), path=search)):
            raise JobError(
                f"there is no command {program}: install Loomwork with its `vllm` extra, "
                "or give the path of vLLM's command in launch.command"
            )
        self._env["PATH"] = f"{Path(found).absolute().parent}{os.pathsep}{path}"
        return found

    @staticmethod
    def _signal(group: int, signum: int) -> None:
        # The watcher outlives the leader, so the group's number is still ours.
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(group, signum)

    def _output(self) -> str:
        start = max(self._log_start, os.fstat(self._log.fileno()).st_size - _TAIL_BYTES)
        return os.pread(self._log.fileno(), _TAIL_BYTES, start).decode(errors="replace")

    def _tail(self) -> str:
        """The last lines, after earlier errors: vLLM's root cause is far above its last line."""
        lines = [line[:300] for line in self._output().splitlines() if line.strip()]
        errors = [line for line in lines[:-_TAIL_LINES] if "Error: " in line]
        return "\n".join([*errors[-3:], *lines[-_TAIL_LINES:]])
