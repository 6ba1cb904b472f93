"""A strategy is a plain async function that grows a context's tree and returns its best nodes."""

from collections.abc import Awaitable, Callable

from loomwork.orchestrator.context import Context
from loomwork.orchestrator.strategies.beam import beam
from loomwork.orchestrator.strategies.best_of_n import best_of_n
from loomwork.orchestrator.strategies.enumeration import enumerate_completions
from loomwork.orchestrator.strategies.mcts import mcts
from loomwork.orchestrator.strategies.particle import particle
from loomwork.orchestrator.strategies.propose import propose
from loomwork.orchestrator.strategies.rollouts import rollouts
from loomwork.orchestrator.strategies.score import score
from loomwork.orchestrator.strategies.shuttle import shuttle
from loomwork.orchestrator.strategies.weave import weave
from loomwork.orchestrator.tree import Node

type Strategy = Callable[[Context], Awaitable[list[Node]]]

STRATEGIES: dict[str, Strategy] = {
    "shuttle": shuttle,
    "weave": weave,
    "beam": beam,
    "particle": particle,
    "mcts": mcts,
    "rollouts": rollouts,
    "best_of_n": best_of_n,
    "enumerate": enumerate_completions,
    "propose": propose,
    "score": score,
}
