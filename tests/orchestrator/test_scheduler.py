import asyncio
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from loomwork.clients.errors import RequestRejected, RunStopped
from loomwork.clients.requests import Reading, Readout, Sampling
from loomwork.clients.tasks import background, gather
from loomwork.orchestrator.scheduler import Scheduler

READOUT = Readout((1, 2))


class FakeModel:
    num_replicas = 1

    def __init__(self, max_in_flight=1000):
        self.max_in_flight = max_in_flight
        self.batches = []
        self.load = self.peak_load = 0
        self.is_open = asyncio.Event()
        self.is_open.set()

    async def sample(self, prompts, sampling, replica):
        await self._serve(prompts, sampling.n)
        return [[prompt] * sampling.n for prompt in prompts]

    async def read(self, prompts, readout, replica):
        await self._serve(prompts, 1)
        return [Reading([-len(prompt)], 0) for prompt in prompts]

    async def _serve(self, prompts, n):
        self.batches.append(prompts)
        self.load += n * len(prompts)
        self.peak_load = max(self.peak_load, self.load)
        await self.is_open.wait()
        await asyncio.sleep(random.random() / 1000)
        self.load -= n * len(prompts)
        if "fatal" in prompts:
            raise RunStopped("down")
        if "bad" in prompts:
            raise RequestRejected("bad")


@pytest.fixture
async def scheduler():
    scheduler = Scheduler(max_idle=4)
    task = asyncio.create_task(scheduler.run())
    yield scheduler
    task.cancel()


async def test_an_earlier_search_goes_first_whatever_the_kind_or_arrival(scheduler):
    model = FakeModel(max_in_flight=1)
    first, second, third = [await scheduler.admit() for _ in range(3)]

    async def two_steps():
        await first.sample(model, "1a", Sampling())
        await first.read(model, ["1b"], READOUT)

    await gather(
        [third.read(model, ["3"], READOUT), second.sample(model, "2", Sampling()), two_steps()]
    )
    assert model.batches == [["1a"], ["1b"], ["2"], ["3"]]


async def test_like_requests_of_different_searches_share_a_batch(scheduler):
    model = FakeModel()
    a, b = await scheduler.admit(), await scheduler.admit()
    await gather(
        [
            a.sample(model, "a", Sampling(n=2)),
            b.sample(model, "b", Sampling(n=2)),
            b.sample(model, "other", Sampling(n=3)),
            a.read(model, ["x", "y", (1, 2)], READOUT),
            b.read(model, ["z"], READOUT),
        ]
    )
    assert model.batches == [["a", "b"], ["x", "y", "z"], [(1, 2)], ["other"]]


async def test_identical_readings_are_computed_once_and_samples_never_merged(scheduler):
    model = FakeModel()
    a, b = await scheduler.admit(), await scheduler.admit()
    both = await gather(ticket.read(model, ["x", "x"], READOUT) for ticket in (a, b))
    assert both == [await a.read(model, ["x", "x"], READOUT)] * 2
    await a.read(model, ["x"], Readout((3,)))
    await gather(ticket.sample(model, "s", Sampling()) for ticket in (a, b))
    assert model.batches == [["x"], ["x"], ["s", "s"]]


async def test_cancelling_one_asker_leaves_a_shared_reading_to_the_other(scheduler):
    model = FakeModel()
    ticket = await scheduler.admit()
    quitter, stayer = (scheduler.submit(ticket, model, "x", READOUT) for _ in range(2))
    quitter.cancel()
    scheduler.submit(ticket, model, "unwanted", READOUT).cancel()
    assert await stayer == Reading([-1], 0)
    assert model.batches == [["x"]]


async def test_a_full_model_does_not_hold_up_another(scheduler):
    full, free = FakeModel(max_in_flight=1), FakeModel()
    full.is_open.clear()
    a, b = await scheduler.admit(), await scheduler.admit()
    blocked = asyncio.create_task(a.read(full, ["x", "y"], READOUT))
    assert await b.sample(free, "b", Sampling()) == ["b"]
    assert full.batches == [["x"]]
    full.is_open.set()
    await blocked


async def test_rows_are_admitted_only_as_the_servers_take_them(scheduler):
    model, searches = FakeModel(max_in_flight=10), []
    model.is_open.clear()

    async def admit_forever():
        while True:
            ticket = await scheduler.admit()
            searches.append(scheduler.submit(ticket, model, "p", Sampling()))

    async with background(admit_forever()):
        while model.load < 10:  # noqa: ASYNC110
            await asyncio.sleep(0.01)
        await asyncio.sleep(0.1)
    assert len(searches) == 10 + 4


async def test_a_fatal_error_comes_out_of_run():
    scheduler = Scheduler(max_idle=1)
    with pytest.raises(RunStopped):
        async with background(scheduler.run()):
            await (await scheduler.admit()).read(FakeModel(), ["fatal"], READOUT)


requests = st.tuples(st.sampled_from(["a", "bb", "cccc", "bad"]), st.integers(0, 5))


@given(st.lists(st.lists(requests, max_size=4), max_size=12), st.integers(5, 20))
async def test_every_request_ends_with_its_own_reply_within_capacity(searches, capacity):
    scheduler, model = Scheduler(max_idle=3), FakeModel(capacity)

    async def search(steps):
        ticket = await scheduler.admit()
        for prompt, n in steps:
            ask = (
                ticket.sample(model, prompt, Sampling(n=n))
                if n
                else ticket.read(model, [prompt], READOUT)
            )
            if prompt == "bad":
                with pytest.raises(RequestRejected):
                    await ask
            else:
                assert await ask == ([prompt] * n or [Reading([-len(prompt)], 0)])
        scheduler.retire(ticket)

    async with asyncio.timeout(60), background(scheduler.run()):
        await gather(search(steps) for steps in searches)
        await gather(scheduler.admit() for _ in range(3))  # every place has been given back
    assert model.peak_load <= capacity
