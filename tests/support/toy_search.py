"""A real Context over a toy generator and scorer, with no server."""

import asyncio
import random

from loomwork.clients.requests import Sampling
from loomwork.orchestrator.context import Context
from loomwork.orchestrator.job_file import load_job
from loomwork.orchestrator.journal import Journal
from loomwork.orchestrator.progress import Progress
from loomwork.orchestrator.prompts import RowPrompt
from loomwork.orchestrator.scorers import Case
from loomwork.orchestrator.strategies import STRATEGIES
from loomwork.orchestrator.tree import Score, Step


class Toy:
    """A response is its path: child i of "ab" is "ab" and the i-th letter."""

    weight = 1.0
    step_tokens = 1
    prompt = RowPrompt("", "", ())

    def __init__(self, value, max_tokens, jitter):
        self.max_tokens = max_tokens
        self._value = value
        self._jitter = jitter

    def first_step(self):
        return Step(0, "", [])

    def sampling(self, parent, n, num_tokens):
        return Sampling(n, min(num_tokens, self.max_tokens - parent.num_tokens))

    async def sample(self, parent, sampling):
        await self._wait()
        size = sampling.max_tokens
        finish = "length" if parent.num_tokens + size == self.max_tokens else None
        return [
            Step(parent.num_tokens, chr(97 + i) * size, [i] * size, finish=finish)
            for i in range(sampling.n)
        ]

    async def score(self, case, responses):
        await self._wait()
        return [Score(self._value(text)) for text in responses]

    async def _wait(self):
        for _ in range(random.randint(0, self._jitter)):
            await asyncio.sleep(0)


def noise(text):
    return random.Random(text).gauss(0, 1)


async def search(value=noise, *, depth=5, seed=0, jitter=0, **settings):
    """Returns the context and the chosen nodes."""
    settings = load_job({"search": settings, "scorer": [{"questions": ["?"]}]}).search
    toy = Toy(value, depth, jitter)
    context = Context(
        seed=seed,
        index=0,
        settings=settings,
        stepper=toy,
        scorers=[toy],
        case=Case("", {}, None),
        journal=Journal({}, lambda place, entry: None),
        progress=Progress(),
        on_event=None,
    )
    return context, await STRATEGIES[settings.strategy](context)
