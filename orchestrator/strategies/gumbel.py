"""The arithmetic of stochastic beam search (Kool, van Hoof and Welling, 2019), in log space."""

import math
from collections.abc import Sequence

from loomwork.orchestrator.logspace import logsumexp


def gumbel(uniform: float) -> float:
    return -math.log(-math.log(uniform))


def log_softmax(values: Sequence[float]) -> list[float]:
    """Values that are all minus infinity share the mass equally."""
    total = logsumexp(values)
    if total == -math.inf:
        return [-math.log(len(values))] * len(values)
    return [value - total for value in values]


def condition_on_max(perturbed: Sequence[float], bound: float) -> list[float]:
    """Shift Gumbel-perturbed values, keeping their order, so that the highest is `bound`."""
    top = max(perturbed)
    shifted = []
    for value in perturbed:
        if value == -math.inf or bound == -math.inf:
            shifted.append(-math.inf)
        elif value == top:
            shifted.append(bound)
        else:
            v = bound - value + math.log(-math.expm1(value - top))
            shifted.append(bound - max(0, v) - math.log1p(math.exp(-abs(v))))
    return shifted
