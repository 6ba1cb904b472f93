"""A run's live counters, and the events that it streams."""

import time
from collections import Counter
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any

from loomwork.orchestrator.advice import Advice
from loomwork.orchestrator.scheduler import Scheduler
from loomwork.orchestrator.spending import Spending

type Event = dict[str, Any]
# A sink that waits holds back the search that called it.
type EventSink = Callable[[Event], Awaitable[None]]


@dataclass
class Progress:
    total_rows: int | None = None
    statuses: Counter[str] = field(default_factory=Counter)  # of every row in the folder
    latest_best: str = ""
    # Once the models are connected.
    scheduler: Scheduler | None = None
    spending: Spending | None = None
    # The rest count from `started`, when the models were ready, and leave out replayed work.
    started: float | None = None
    num_new_rows: int = 0
    advice: Advice = field(default_factory=Advice)
    num_nodes: int = 0
    num_generated_tokens: int = 0
    live_shares: dict[int, float] = field(default_factory=dict)  # of each live row's budget
    budget_is_a_cap: bool = False  # far above what a row takes, so that its share says nothing

    @property
    def seconds(self) -> float:
        return 0.0 if self.started is None else time.monotonic() - self.started

    @property
    def seconds_left(self) -> float | None:
        shares = () if self.budget_is_a_cap else self.live_shares.values()
        under_way = sum(min(share, 1) for share in shares)
        if self.total_rows is None or not self.num_new_rows + under_way:
            return None
        rows_left = max(0, self.total_rows - self.statuses.total() - under_way)
        return self.seconds * rows_left / (self.num_new_rows + under_way)
