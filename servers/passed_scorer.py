"""Calls a scorer that was passed as a function. It stays in the user's process."""

import asyncio
import threading
import time
import traceback
from collections.abc import AsyncIterator, Callable, Mapping
from concurrent.futures import Future, InvalidStateError
from contextlib import asynccontextmanager, suppress
from queue import SimpleQueue
from typing import Any, NamedTuple

from loomwork.clients.log import log
from loomwork.clients.tasks import background
from loomwork.orchestrator.inputs.values import as_json
from loomwork.orchestrator.scorers.python import ScoreFunction
from loomwork.orchestrator.settings.python import PythonSettings
from loomwork.servers import score_calls
from loomwork.servers.user_code import check_signature, describe_error

_CHECKS_PER_TIMEOUT = 10


class _Overran(Exception):
    pass


class _Call(NamedTuple):
    arguments: tuple[object, ...]
    reply: Future[object]


@asynccontextmanager
async def calling(settings: PythonSettings) -> AsyncIterator[ScoreFunction]:
    """An async function runs on this loop, and a plain one on a thread, one call at a time."""
    function, name, seconds = settings.passed, settings.name, settings.timeout_seconds
    assert function
    check_signature(function, f"the scorer {name}", score_calls.PARAMETERS)
    thread, slots = _Caller(function, seconds), asyncio.Semaphore(settings.concurrency)
    has_raised = False

    async def await_here(*arguments: object) -> object:
        async with slots:
            try:
                async with asyncio.timeout(seconds) as limit:
                    return await function(*arguments)
            except TimeoutError:
                if limit.expired():
                    raise _Overran from None
                raise

    call = await_here if score_calls.is_async(function) else thread.call

    async def score(prompt: str, response: str, row: Mapping[str, Any]) -> float:
        nonlocal has_raised
        try:
            outcome = score_calls.outcome_of(await call(prompt, response, as_json(row)))
        except _Overran:
            outcome = score_calls.overrun(seconds)
        except (Exception, SystemExit, asyncio.CancelledError) as error:
            if isinstance(error, asyncio.CancelledError) and _is_being_cancelled():
                raise
            outcome = describe_error(error)
            if not has_raised:
                frames = "".join(traceback.format_tb(error.__traceback__))
                log.warning(f"the scorer {name} raised an error, first at:\n{frames}")
            has_raised = True
        if isinstance(outcome, str):
            raise score_calls.failure(name, outcome)
        return outcome

    async with background(thread.run()):
        yield score


def _is_being_cancelled() -> bool:
    task = asyncio.current_task()
    return bool(task and task.cancelling())


class _Caller:
    """A call that overruns cannot be stopped, so it is left behind with its thread."""

    def __init__(self, function: Callable[..., Any], timeout_seconds: float) -> None:
        self._function = function
        self._timeout_seconds = timeout_seconds
        self._calls: SimpleQueue[_Call | None] = SimpleQueue()
        self._latest: tuple[Future[object], float] | None = None  # and when it began

    async def call(self, *arguments: object) -> object:
        self._calls.put(call := _Call(arguments, Future()))
        return await asyncio.wrap_future(call.reply)

    async def run(self) -> None:
        try:
            while True:
                threading.Thread(target=self._work, daemon=True).start()
                while not self._fail_overrun():  # noqa: ASYNC110
                    await asyncio.sleep(self._timeout_seconds / _CHECKS_PER_TIMEOUT)
        finally:
            self._calls.put(None)

    def _fail_overrun(self) -> bool:
        if self._latest:
            reply, began = self._latest
            if time.monotonic() - began > self._timeout_seconds:
                with suppress(InvalidStateError):
                    reply.set_exception(_Overran())
                    return True
        return False

    def _work(self) -> None:
        with suppress(InvalidStateError):  # the call overran, and another thread has taken over
            while call := self._calls.get():
                if not call.reply.set_running_or_notify_cancel():
                    continue
                self._latest = call.reply, time.monotonic()
                try:
                    value = score_calls.call_plainly(self._function, call.arguments)
                except StopIteration as error:  # which no future can hold
                    stand_in = RuntimeError("StopIteration").with_traceback(error.__traceback__)
                    call.reply.set_exception(stand_in)
                except (Exception, SystemExit, asyncio.CancelledError) as error:
                    call.reply.set_exception(error)
                else:
                    call.reply.set_result(value)
