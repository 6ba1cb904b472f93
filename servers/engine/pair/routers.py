"""Which tokens the large model is consulted on, from the small one's probabilities."""

import inspect
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from loomwork.clients.errors import JobError
from loomwork.orchestrator.pair import Pair
from loomwork.orchestrator.source import Source
from loomwork.orchestrator.svm import NUM_FEATURES, Svm
from loomwork.servers.engine.sampler import top_logprobs
from loomwork.servers.user_code import load_function, raised, refuse_clashes

# For each row of the small model's logits: whether it is routed, or why there is no telling.
type Router = Callable[[Tensor], Sequence[bool | str]]


def create_router(pair: Pair) -> Router:
    if pair.svm:
        return _by_svm(pair.svm)
    if pair.source:
        return _by_function(pair.source)
    kind, threshold = pair.settings.router, pair.settings.threshold or 0.0
    if kind == "threshold":
        return lambda logits: (_highest(logits, 1)[:, 0] < threshold).tolist()
    if kind == "margin":
        return lambda logits: (torch.sub(*_highest(logits, 2).T) < threshold).tolist()
    return lambda logits: [kind == "always"] * len(logits)


def _highest(logits: Tensor, count: int) -> Tensor:
    """Probabilities, before temperature and filters."""
    return top_logprobs(logits, count)[0].exp().cpu()


def _by_svm(svm: Svm) -> Router:
    vectors, weights = (torch.tensor(x, dtype=torch.float64) for x in (svm.vectors, svm.weights))

    def route(logits: Tensor) -> list[bool]:
        distances = torch.cdist(_highest(logits, NUM_FEATURES).double(), vectors)
        return (distances.square_().mul_(-svm.gamma).exp_() @ weights > -svm.intercept).tolist()

    return route


def _by_function(source: Source) -> Router:
    refuse_clashes(source.file, source.texts)
    function = load_function(source.file, source.name, source.texts, ("probabilities",))
    if inspect.iscoroutinefunction(function):
        raise JobError(f"the router {source.name} in {source.file} must not be async")

    def ask(probabilities: object) -> bool | str:
        try:
            answer = function(probabilities)
        except (Exception, SystemExit) as error:
            return f"the router {source.name} {raised(error)}"
        if isinstance(answer, bool | np.bool_):
            return bool(answer)
        return f"the router {source.name} returned a {type(answer).__name__}, and not True or False"

    return lambda logits: list(map(ask, logits.float().softmax(-1).cpu().numpy()))
