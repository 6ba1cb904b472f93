"""Random searches on random fleets, under every fault at once, in virtual time."""

import asyncio
import itertools
import random
from collections import Counter
from contextlib import suppress
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from loomwork.clients.errors import RequestRejected, RunStopped
from loomwork.clients.requests import Readout, Sampling
from loomwork.clients.tasks import background, gather
from loomwork.orchestrator.scheduler import Scheduler
from loomwork.orchestrator.scheduler.requests import Merger
from loomwork.orchestrator.settings.models import ModelSettings
from loomwork.orchestrator.settings.operation import LimitSettings
from loomwork.orchestrator.spending import Spending
from tests.support.faulty_fleet import FaultyModel, reply_to
from tests.support.simulation.clock import VirtualLoop

PRICED = ModelSettings(prompt_price=1e4, generated_price=3e4)
TEXTS = [*"abcdefgh", "long " * 30, "odd", "odd one", "bad", (1, 2), (1, 2, 3)]
SECONDS = 3000  # virtual


class World:
    def __init__(self, seed, limits):
        random.seed(seed)  # for the delays between retries
        self.rng = rng = random.Random(seed)
        self.models = [FaultyModel(name, rng) for name in "xy"[: rng.randint(1, 2)]]
        self.spending = Spending(limits, dict.fromkeys(self.models, PRICED), {})
        self.scheduler = Scheduler(self.models, rng.randint(1, 6), self.spending)
        self.endings = Counter()  # of each request that has been made
        self._numbers = itertools.count()

    async def run(self):
        requests_for, settle = Merger.requests_for, Merger.settle

        def made(*arguments):
            self.endings.update(dict.fromkeys(requests := requests_for(*arguments), 0))
            return requests

        def ended(merger, request, outcome):
            self.endings[request] += 1
            settle(merger, request, outcome)

        with mock.patch.multiple(Merger, requests_for=made, settle=ended):
            async with asyncio.timeout(SECONDS), background(self.scheduler.run()):
                await gather(self._search() for _ in range(self.rng.randint(1, 12)))
                while not all(self.endings.values()):  # noqa: ASYNC110 (those that were given up)
                    await asyncio.sleep(1)

    async def _search(self):
        rng, ticket = self.rng, await self.scheduler.admit()
        with suppress(RequestRejected, RunStopped, TimeoutError):
            async with asyncio.timeout(rng.choice([None, None, 3 * rng.random()])):
                for _ in range(rng.randint(0, 4)):
                    await gather(self._ask(ticket) for _ in range(rng.randint(1, 3)))
        self.scheduler.retire(ticket, is_typical=rng.random() < 0.5)

    async def _ask(self, ticket):
        rng, model = self.rng, self.rng.choice(self.models)
        if rng.random() < 0.5:
            prompts, kind = rng.choices(TEXTS, k=rng.randint(0, 5)), Readout((rng.randint(1, 2),))
        else:
            prompts = [f"{rng.choice(TEXTS)} {next(self._numbers)}"]
            kind = Sampling(rng.choice([1, 3, 30]), rng.choice([1, 8]))
        with suppress(TimeoutError):
            async with asyncio.timeout(rng.choice([None, None, None, rng.random()])):
                replies = await self.scheduler.ask(ticket, model, prompts, kind)
                assert replies == [reply_to(prompt, kind) for prompt in prompts]
                assert not any("bad" in prompt for prompt in prompts)


caps = st.just({}) | st.fixed_dictionaries({"tokens": st.integers(20, 1000)})
caps |= st.fixed_dictionaries({"cost": st.integers(1, 40).map(lambda n: n / 4 + 0.005)})


@settings(max_examples=200)
@given(st.integers(0, 2**32), caps)
def test_every_request_ends_once_and_all_that_it_held_is_given_back(seed, cap):
    world = World(seed, LimitSettings(**cap))
    with asyncio.Runner(loop_factory=VirtualLoop) as runner:
        runner.run(world.run())

    assert set(world.endings.values()) <= {1}
    for model, fleet in world.scheduler.fleets.items():
        assert set(model.served.values()) <= {1}
        assert not any(server.was_overfilled for server in model.servers)
        assert (fleet.unseated, fleet.merger._unread) == ([], {})
        for lane in fleet.lanes:
            assert (lane.seats, lane.heap, lane.replica.window.num_in_flight) == ({}, [], 0)
            assert lane.num_held_tokens == pytest.approx(0, abs=1e-6)
    spending, totals = world.spending, world.spending.totals().values()
    assert world.scheduler._num_idle == spending._num_allowances == spending._allowed_tokens == 0
    assert spending._allowed_cost == pytest.approx(0, abs=1e-9)
    spent = {"tokens": sum(each.prompt_tokens + each.generated_tokens for each in totals)}
    spent["cost"] = sum(each.cost for each in totals)
    assert all(spent[name] <= most for name, most in cap.items())


def test_a_bad_request_is_blamed_though_most_calls_are_refused():
    async def ask():
        random.seed(0)
        model = FaultyModel("x", random.Random(0))
        for server in model.servers:
            server._refusals, server._dislikes = 0.9, "odd"
        scheduler = Scheduler([model], max_idle=1)
        async with asyncio.timeout(SECONDS), background(scheduler.run()):
            await (await scheduler.admit()).sample(model, "odd", Sampling())

    with asyncio.Runner(loop_factory=VirtualLoop) as runner, pytest.raises(RequestRejected):
        runner.run(ask())
