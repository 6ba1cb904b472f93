"""The live progress display, or a log line now and then where stderr is not a terminal."""

import asyncio
import itertools
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from datetime import timedelta

from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.text import Text

from loomwork.clients.log import log, log_to
from loomwork.clients.tasks import background
from loomwork.clients.text import counted, one_line
from loomwork.orchestrator.progress import Progress

_REFRESH_SECONDS = 0.5
_REFRESHES_PER_LOG_LINE = 60
_BEST_LINES = 3


class _ConsoleHandler(logging.Handler):
    """Prints above the live display."""

    def __init__(self, console: Console) -> None:
        super().__init__()
        self._console = console
        self.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%H:%M:%S"))

    def emit(self, record: logging.LogRecord) -> None:
        style = "yellow" if record.levelno >= logging.WARNING else "dim"
        self._console.print(Text(self.format(record), style), soft_wrap=True)


@asynccontextmanager
async def show_progress(progress: Progress) -> AsyncIterator[None]:
    console = Console(stderr=True)
    live = Live(console=console, auto_refresh=False, transient=True, redirect_stdout=False)

    async def refresh() -> None:
        for count in itertools.count(1):
            await asyncio.sleep(_REFRESH_SECONDS)
            if progress.started is None:
                continue
            if console.is_interactive:
                live.start()
                live.update(_render(progress, console.width), refresh=True)
            elif count % _REFRESHES_PER_LOG_LINE == 0:
                log.info(summary(progress))

    with log_to(_ConsoleHandler(console)):
        try:
            async with background(refresh()):
                yield
        finally:
            live.stop()


def summary(progress: Progress, *, with_time_left: bool = True) -> str:
    num_done = progress.statuses.total()
    facts = [f"{num_done:,}/{max(num_done, progress.total_rows or 0):,} rows"]
    advice, statuses = progress.advice, progress.statuses
    facts += [f"{statuses[name]:,} {name}" for name in ("rejected", "failed") if statuses[name]]
    if advice.num_short_lists:
        facts.append(f"{advice.num_short_lists:,} with a short list")
    if advice.num_cut_off:
        facts.append(f"{advice.num_cut_off:,} of {counted(advice.num_results, 'result')} cut off")
    if advice.share_searched is not None:
        facts.append(f"{advice.share_searched:.0%} of each response searched")
    if seconds := progress.seconds:
        facts.append(f"{progress.num_nodes / seconds:,.1f} nodes/s")
        facts.append(f"{progress.num_generated_tokens / seconds:,.0f} tokens/s")
    if with_time_left and (left := progress.seconds_left) is not None:
        facts.append(f"{timedelta(seconds=round(left))} left")
    return ", ".join(facts)


def _render(progress: Progress, width: int) -> Group:
    best = Text("best: ", "dim")
    best.append(one_line(progress.latest_best)[-_BEST_LINES * width :], "not dim")
    bar = ProgressBar(progress.total_rows, progress.statuses.total())
    return Group(bar, Text("\n" + summary(progress)), best)
