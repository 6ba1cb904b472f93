"""Sums of probabilities that are held as logarithms."""

import math
from collections.abc import Sequence


def logsumexp(values: Sequence[float]) -> float:
    top = max(values)
    if top == -math.inf:
        return top
    return top + math.log(sum([math.exp(value - top) for value in values]))
