"""`loomwork chat`: lines from the keyboard or a pipe, and replies on stdout as they are written."""

import asyncio
import signal
import sys
import tempfile
from collections.abc import Iterator
from contextlib import aclosing, suppress
from pathlib import Path

from loomwork.clients.errors import BadReply, RequestRejected, RunStopped, ServerDown
from loomwork.clients.text import printable
from loomwork.orchestrator.conversation import Conversation, open_conversation
from loomwork.orchestrator.job import Job
from loomwork.servers.launcher import Launcher

CHAT_JOB = {"generator": {"max_tokens": 1024}, "search": {"strategy": "best_of_n"}}


def chat_in_terminal(job: Job, system: str | None) -> int:
    """Returns the exit status, which is 1 if a line got no reply."""

    async def main() -> int:
        status = 0
        async with open_conversation(job, system, Launcher(job), log_file) as conversation:
            signal.signal(signal.SIGINT, signal.default_int_handler)  # so that it ends `input`
            try:
                for line in _lines():  # this blocks the loop, which has nothing else to do
                    if line.strip() == "/reset":
                        conversation.reset()
                    elif line.strip() and not await _reply(conversation, line):
                        status = 1
            except KeyboardInterrupt:
                return 130
        return status

    with tempfile.NamedTemporaryFile(prefix="loomwork-", suffix=".log", delete=False) as log:
        log_file = Path(log.name)
    try:
        status = asyncio.run(main())
    except BaseException as error:
        if str(log_file) not in str(error):  # a crash of the local process points to its log
            log_file.unlink()
        raise
    log_file.unlink()
    return status


def _lines() -> Iterator[str]:
    sys.stdin.reconfigure(errors="replace")  # type: ignore[union-attr]
    if not (sys.stdin.isatty() and sys.stdout.isatty()):
        yield from (line.rstrip("\r\n") for line in sys.stdin)
        return
    with suppress(ImportError):
        import readline  # noqa: F401  (it gives `input` editing and history)
    print("/reset forgets the conversation, Ctrl-C stops a reply, and Ctrl-D leaves.")
    with suppress(EOFError):
        while True:
            yield input("> ")
    print()


async def _reply(conversation: Conversation, line: str) -> bool:
    async def show() -> None:
        try:
            async with aclosing(conversation.reply_to(line)) as pieces:
                async for piece in pieces:
                    print(printable(piece.replace("\t", "    ")), end="", flush=True)
        finally:
            print(flush=True)
        if conversation.was_cut_off:
            print("(cut off by generator.max_tokens, or by the context)", file=sys.stderr)

    loop, showing = asyncio.get_running_loop(), asyncio.create_task(show())
    loop.add_signal_handler(signal.SIGINT, showing.cancel)
    try:
        await asyncio.wait([showing])
        if showing.cancelled() and not sys.stdin.isatty():
            raise KeyboardInterrupt
        with suppress(asyncio.CancelledError):
            showing.result()
    except (BadReply, RequestRejected, RunStopped, ServerDown) as error:
        print(printable(f"error: {error}"), file=sys.stderr)
        return False
    finally:
        showing.cancel()
        loop.remove_signal_handler(signal.SIGINT)
    return True
