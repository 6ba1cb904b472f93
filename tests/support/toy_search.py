"""A real Context over a toy generator and scorer, with no server."""

import asyncio
import random
from collections import Counter

from loomwork.clients.requests import Sampling
from loomwork.orchestrator.context import Context
from loomwork.orchestrator.job_file import load_job
from loomwork.orchestrator.journal import Journal
from loomwork.orchestrator.jury import Jury
from loomwork.orchestrator.progress import Progress
from loomwork.orchestrator.prompts import RowPrompt
from loomwork.orchestrator.scene import Scene
from loomwork.orchestrator.scorers import Case
from loomwork.orchestrator.settings.gate import BaseScorerSettings
from loomwork.orchestrator.strategies import STRATEGIES
from loomwork.orchestrator.tree import Score, Step


class ToyWriter:
    """A response is its path, a letter for each step, unless `write(parent, i)` says otherwise."""

    usual_step_tokens = 1
    prompt = RowPrompt("", "", ())

    def __init__(self, max_tokens, jitter, write):
        self.max_tokens = max_tokens
        self._jitter = jitter
        self._write = write or (lambda parent, i: chr(97 + i))
        self._num_children = Counter()

    def first_step(self):
        return Step(0, "", [])

    def sampling(self, parent, n, to_end):
        return Sampling(n, self.max_tokens - parent.num_tokens if to_end else 1)

    async def sample(self, parent, sampling):
        first = self._num_children[parent]
        self._num_children[parent] += sampling.n
        letters = [self._write(parent, first + i) for i in range(sampling.n)]
        await _wait(self._jitter)
        size = sampling.max_tokens
        steps = []
        for letter in letters:
            is_last = parent.num_tokens + size == self.max_tokens
            finish = "eos" if letter == "." else "length" if is_last else None
            steps.append(
                Step(parent.num_tokens, letter * size, [ord(letter)] * size, finish=finish)
            )
        return steps


class ToyScorer:
    weight = 1.0

    def __init__(self, value, jitter, least):
        self.settings = BaseScorerSettings(required=least is not None, min=least)
        self._value = value
        self._jitter = jitter

    async def score(self, case, responses):
        await _wait(self._jitter)
        return [Score(self._value(text)) for text in responses]

    def split(self):
        return [self]


async def _wait(jitter):
    for _ in range(random.randint(0, jitter)):
        await asyncio.sleep(0)


def noise(text):
    return random.Random(text).gauss(0, 1)


def drawing(letters, seed=0):
    """A writer that picks each step from these, and ends a response with a full stop."""
    return lambda parent, i: random.Random(f"{seed} {parent.key} {i}").choice(letters)


def toy_context(value=noise, *, depth=5, seed=0, jitter=0, write=None, least=None, **settings):
    scorer = {"questions": ["?"], "required": least is not None}
    job = {"generator": {"max_tokens": depth, "step_tokens": 1}, "scorer": [scorer]}
    writer = ToyWriter(depth, jitter, write)
    return Context(
        seed=seed,
        index=0,
        settings=load_job(job | {"search": settings}).search,
        scene=Scene(Case("", {}, None), writer.prompt, writer),
        open_scene=None,
        jury=Jury([ToyScorer(value, jitter, least)]),
        next_tokens=None,
        journal=Journal({}, lambda place, entry: None),
        progress=Progress(),
        on_event=None,
    )


async def search(value=noise, *, strategy="weave", **settings):
    """Returns the context and the chosen nodes."""
    context = toy_context(value, strategy=strategy, **settings)
    return context, await STRATEGIES[strategy](context)
