"""Quality against tokens, and how many more tokens one system needs than another."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

NUM_RESAMPLES = 2000


class Curve(NamedTuple):
    """One system at several sizes. Each array has a line for each size, and a column a prompt."""

    quality: np.ndarray
    computed: np.ndarray
    billed: np.ndarray

    def points(self, cost: str, prompts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The mean tokens and quality over these prompts."""
        return getattr(self, cost)[:, prompts].mean(1), self.quality[:, prompts].mean(1)

    def then(self, other: "Curve") -> "Curve":
        return Curve(*map(np.concatenate, zip(self, other, strict=True)))


def resamples(num_prompts: int) -> np.ndarray:
    return np.random.default_rng(0).integers(num_prompts, size=(NUM_RESAMPLES, num_prompts))


def quality_interval(curve: Curve) -> np.ndarray:
    """The ends of a 95% interval at each size."""
    means = curve.quality[:, resamples(curve.quality.shape[1])].mean(2)
    return np.percentile(means, [2.5, 97.5], axis=1)


def tokens_for(quality: float, tokens: np.ndarray, qualities: np.ndarray) -> float:
    """Where a curve first reaches it, or infinity. Points are joined in log-tokens.

    The first is plain sampling, far below the rest. What lies between it and the second is had by
    searching only some prompts, which is linear in tokens.
    """
    for i, reached in enumerate(qualities):
        if reached >= quality:
            if not i:
                return tokens[0]
            share = (quality - qualities[i - 1]) / (reached - qualities[i - 1])
            if i == 1:
                return tokens[0] + share * (tokens[1] - tokens[0])
            return tokens[i - 1] * (tokens[i] / tokens[i - 1]) ** share
    return np.inf


def saving(curve: Curve, others: Sequence[Curve], cost: str, prompts: np.ndarray) -> float:
    """The fewest tokens with which any other matches a point of `curve`, over that point's.

    It is the geometric mean over the points. One that no other reaches is left out.
    """
    rivals = [other.points(cost, prompts) for other in others]
    ratios = [
        min(tokens_for(quality, *rival) for rival in rivals) / tokens
        for tokens, quality in zip(*curve.points(cost, prompts), strict=True)
    ]
    finite = [ratio for ratio in ratios if ratio < np.inf]
    return float(np.exp(np.mean(np.log(finite)))) if finite else np.nan


def saving_with_interval(curve: Curve, others: Sequence[Curve], cost: str) -> str:
    num_prompts = curve.quality.shape[1]
    if np.isnan(middle := saving(curve, others, cost, np.arange(num_prompts))):
        return "never matched"
    draws = [saving(curve, others, cost, prompts) for prompts in resamples(num_prompts)]
    low, high = np.nanpercentile(draws, [2.5, 97.5])
    return f"{middle:.2f} ({low:.2f} to {high:.2f})"
