"""A strategy is a plain async function that grows a context's tree and returns its best nodes."""

from collections.abc import Awaitable, Callable
from typing import TypeAlias

from loomwork.orchestrator.context import Context
from loomwork.orchestrator.strategies.best_of_n import best_of_n
from loomwork.orchestrator.strategies.enumeration import enumerate_completions
from loomwork.orchestrator.strategies.weave import weave
from loomwork.orchestrator.tree import Node

Strategy: TypeAlias = Callable[[Context], Awaitable[list[Node]]]

STRATEGIES: dict[str, Strategy] = {
    "weave": weave,
    "best_of_n": best_of_n,
    "enumerate": enumerate_completions,
}
