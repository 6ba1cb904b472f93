"""A particle filter whose weighted responses tend to p(response) * exp(score / temperature)."""

import bisect
import itertools
import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from loomwork.clients.tasks import gather
from loomwork.orchestrator.context import Context
from loomwork.orchestrator.strategies.gumbel import log_softmax
from loomwork.orchestrator.strategies.subtrees import Rounds, in_subtrees
from loomwork.orchestrator.tree import Node


class Particle(NamedTuple):
    node: Node
    paid: float = 0.0  # the part of its score that resampling has turned into copies


async def particle(context: Context) -> list[Node]:
    return await in_subtrees(context, _rounds)


async def _rounds(context: Context, budget: int) -> Rounds:
    settings = context.settings
    particles = [Particle(context.root)] * min(settings.particles, budget)
    while 0 < (cost := sum(not each.node.has_ended for each in particles)) <= budget:
        budget -= cost
        particles = await advance(context, particles)
        yield [each.node for each in particles]
        weights = weigh(particles, settings.temperature)
        is_over = all(each.node.has_ended for each in particles)
        if not is_over and effective_share(weights) < settings.resample_below:
            newest = max((each.node for each in particles), key=lambda node: node.id)
            particles = resample(particles, weights, context.uniform(newest, "resample"))


async def advance(context: Context, particles: Sequence[Particle]) -> list[Particle]:
    """One more step for each that has not ended. Copies of a node ask for theirs together."""
    copies = Counter(each for each in particles if not each.node.has_ended)
    families = await gather(context.generate(each.node, n) for each, n in copies.items())
    moved = [
        Particle(child, each.paid)
        for each, family in zip(copies, families, strict=True)
        for child in family
    ]
    await context.score([each.node for each in moved])
    return moved + [each for each in particles if each.node.has_ended]


def weigh(particles: Sequence[Particle], temperature: float) -> list[float]:
    """They sum to 1."""
    logits = [(each.node.value - each.paid) / temperature for each in particles]
    return list(map(math.exp, log_softmax(logits)))


def effective_share(weights: Sequence[float]) -> float:
    """The effective sample size, over the number of particles."""
    return 1 / sum(weight * weight for weight in weights) / len(weights)


def resample(particles: Sequence[Particle], weights: Sequence[float], u: float) -> list[Particle]:
    """Systematic: each gets its expected number of copies, rounded up or down by one draw."""
    bounds, n = list(itertools.accumulate(weights)), len(particles)
    nodes = (particles[bisect.bisect_left(bounds, bounds[-1] * (i + u) / n)].node for i in range(n))
    return [Particle(node, node.value) for node in nodes]
