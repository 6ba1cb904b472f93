import asyncio
import random
from dataclasses import replace
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from loomwork.clients.abilities import VLLM
from loomwork.clients.errors import RequestRejected, RunStopped
from loomwork.clients.pool import Patience, ReplicaPool
from loomwork.clients.replica import Replica
from loomwork.clients.requests import Reading, Readout, Sample, Sampling
from loomwork.clients.tasks import background, gather
from loomwork.orchestrator.scheduler import Scheduler

READOUT = Readout((1, 2))


def echo(prompt):
    return Sample(prompt, [0], [0.0], "length")


class FakeModel:
    abilities = VLLM

    def __init__(self, max_in_flight=1000):
        async def no_metrics(path):
            return b""

        client = SimpleNamespace(model="m", transport=SimpleNamespace(url="u", fetch=no_metrics))
        self.pool = ReplicaPool([Replica(client, max_in_flight)], Patience())
        self.batches = []
        self.load = self.peak_load = 0
        self.is_open = asyncio.Event()
        self.is_open.set()

    async def sample(self, prompts, sampling, replica):
        await self._serve(prompts, sampling.n)
        return [[echo(prompt)] * sampling.n for prompt in prompts]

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
async def scheduling():
    tasks = []

    def start(*models):
        scheduler = Scheduler(models, max_idle=4)
        tasks.append(asyncio.create_task(scheduler.run()))
        return scheduler

    yield start
    for task in tasks:
        task.cancel()


async def test_an_earlier_search_goes_first_whatever_the_kind_or_arrival(scheduling):
    model = FakeModel(max_in_flight=1)
    scheduler = scheduling(model)
    first, second, third = [await scheduler.admit() for _ in range(3)]

    async def two_steps():
        await first.sample(model, "1a", Sampling())
        await first.read(model, ["1b"], READOUT)

    await gather(
        [third.read(model, ["3"], READOUT), second.sample(model, "2", Sampling()), two_steps()]
    )
    assert model.batches == [["1a"], ["1b"], ["2"], ["3"]]


async def test_like_requests_of_different_searches_share_a_batch(scheduling):
    model = FakeModel()
    scheduler = scheduling(model)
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


async def test_identical_readings_are_computed_once_and_samples_never_merged(scheduling):
    model = FakeModel()
    scheduler = scheduling(model)
    a, b = await scheduler.admit(), await scheduler.admit()
    both = await gather(ticket.read(model, ["x", "x"], READOUT) for ticket in (a, b))
    assert both == [await a.read(model, ["x", "x"], READOUT)] * 2
    await a.read(model, ["x"], Readout((3,)))
    await gather(ticket.sample(model, "s", Sampling()) for ticket in (a, b))
    assert model.batches == [["x"], ["x"], ["s", "s"]]


async def test_cancelling_one_asker_leaves_a_shared_reading_to_the_other(scheduling):
    model = FakeModel()
    scheduler = scheduling(model)
    ticket = await scheduler.admit()
    quitter, stayer = (
        asyncio.create_task(ticket.read(model, prompts, READOUT))
        for prompts in (["x", "unwanted"], ["x"])
    )
    await asyncio.sleep(0)
    quitter.cancel()
    assert await stayer == [Reading([-1], 0)]
    assert model.batches == [["x"]]


async def test_a_full_model_does_not_hold_up_another(scheduling):
    full, free = FakeModel(max_in_flight=1), FakeModel()
    scheduler = scheduling(full, free)
    full.is_open.clear()
    a, b = await scheduler.admit(), await scheduler.admit()
    blocked = asyncio.create_task(a.read(full, ["x", "y"], READOUT))
    assert await b.sample(free, "b", Sampling()) == [echo("b")]
    assert full.batches == [["x"]]
    full.is_open.set()
    await blocked


async def test_rows_are_admitted_only_as_the_servers_take_them(scheduling):
    model, searches = FakeModel(max_in_flight=10), []
    scheduler = scheduling(model)
    model.is_open.clear()

    async def admit_forever():
        while True:
            ticket = await scheduler.admit()
            searches.append(asyncio.create_task(ticket.sample(model, "p", Sampling())))

    async with background(admit_forever()):
        while model.load < 10:  # noqa: ASYNC110
            await asyncio.sleep(0.01)
        await asyncio.sleep(0.1)
    assert len(searches) == 10 + 4
    for search in searches:
        search.cancel()


async def test_a_fatal_error_comes_out_of_run():
    scheduler = Scheduler([model := FakeModel()], max_idle=1)
    with pytest.raises(RunStopped):
        async with background(scheduler.run()):
            await (await scheduler.admit()).read(model, ["fatal"], READOUT)


requests = st.tuples(st.sampled_from(["a", "bb", "cccc", "bad"]), st.integers(0, 5))


@given(st.lists(st.lists(requests, max_size=4), max_size=12), st.integers(5, 20))
async def test_every_request_ends_with_its_own_reply_within_capacity(searches, capacity):
    scheduler = Scheduler([model := FakeModel(capacity)], max_idle=3)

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
                assert await ask == ([echo(prompt)] * n or [Reading([-len(prompt)], 0)])
        scheduler.retire(ticket)

    async with asyncio.timeout(60), background(scheduler.run()):
        await gather(search(steps) for steps in searches)
        await gather(scheduler.admit() for _ in range(3))  # every place has been given back
        extra = asyncio.create_task(scheduler.admit())  # and no more than those
        await asyncio.sleep(0)
        assert extra.cancel()
    assert model.peak_load <= capacity
    [lane] = scheduler.fleets[model].lanes
    assert (lane.seats, lane.heap, lane.replica.window.num_in_flight) == ({}, [], 0)


async def test_a_server_that_takes_no_lists_gets_one_prompt_a_request(scheduling):
    model = FakeModel()
    model.abilities = replace(VLLM, max_batch_prompts=1)
    await (await scheduling(model).admit()).read(model, ["x", "y"], READOUT)
    assert model.batches == [["x"], ["y"]]
