"""Admission, placement and recovery, on simulated servers. The seconds are virtual."""

import asyncio
import random

import pytest

from loomwork import RunStopped
from tests.support.simulation import server as server_module
from tests.support.simulation import simulate, url_of
from tests.support.simulation.server import SimulatedServer
from tests.support.simulation.words import WordModel


def fleet(*speeds, **settings):
    model = WordModel()
    return [SimulatedServer(model, speed, **settings) for speed in speeds]


def prompts(count, num_words=100, opening=""):
    draw = random.Random(0).choices
    return [opening + " ".join(draw("abcdefgh", k=num_words)) for _ in range(count)]


def job(num_servers=1, scorer=None, **generator):
    servers = [url_of(i) for i in range(num_servers)]
    return {
        "input": {"chat": False},
        "generator": {"servers": servers, "min_tokens": 256} | generator,
        "scorer": [{"questions": ["Good?"], "chat": False} | (scorer or {})],
        "search": {"budget": 12, "round_budget": 4, "complete": False},
    }


def computed(servers):
    return sum(server.cache.num_queried - server.cache.num_hit for server in servers)


def test_live_trees_fit_the_cache_and_the_first_result_comes_early():
    rows = prompts(48, 700)
    roomy, tight = fleet(2000), fleet(2000, cache_tokens=40_000)
    blind = fleet(2000, cache_tokens=40_000, has_metrics=False)
    simulate(job(), rows, roomy)
    fitted = simulate(job(), rows, tight)
    crowded = simulate(job(max_in_flight=1000), rows, blind)
    assert computed(tight) < 1.02 * computed(roomy) < computed(blind) / 2
    assert fitted.seconds < crowded.seconds / 1.75
    assert fitted.result_times[0] < 0.15 * fitted.seconds
    assert fitted.peak_searches >= 12


def test_a_prefix_that_all_rows_share_is_counted_once():
    rows = prompts(100, 20, opening="same " * 2000)
    assert simulate(job(), rows, fleet(2000, cache_tokens=30_000)).peak_searches > 25


def test_a_tree_larger_than_its_share_of_the_cache_still_runs():
    assert simulate(job(), prompts(3, 900), fleet(2000, cache_tokens=1500)).peak_searches == 1


@pytest.mark.parametrize("has_metrics", [True, False])
def test_a_large_server_is_filled(monkeypatch, has_metrics):
    monkeypatch.setattr(server_module, "MAX_SEQUENCES", 512)
    monkeypatch.setattr(server_module, "STEP_OVERHEAD_TOKENS", 2000)
    [server] = fleet(100_000, has_metrics=has_metrics)
    sampling = job(max_tokens=64, min_tokens=64) | {"scorer": []}
    sampling["search"] = {"strategy": "best_of_n", "budget": 16}
    simulate(sampling, prompts(500, 10), [server])
    assert 512 <= server.peak_sequences < 2048


def test_trees_stay_with_their_prefixes_and_unequal_replicas_are_all_used():
    rows, alone, mixed = prompts(400), fleet(7000), fleet(4000, 2000, 1000)
    simulate(job(), rows, alone)
    simulate(job(3), rows, mixed)
    assert computed(mixed) < 1.02 * computed(alone)
    shares = [server.num_generated / alone[0].num_generated for server in mixed]
    assert shares == pytest.approx([4 / 7, 2 / 7, 1 / 7], abs=0.04)


@pytest.mark.parametrize("has_metrics", [True, False])
@pytest.mark.parametrize("state", ["dead", "stuck", "refusing", "gone", "faulty"])
def test_work_leaves_a_failed_replica_and_comes_back(state, has_metrics):
    servers, counts = fleet(1000, 1000, has_metrics=has_metrics), []

    async def script():
        await asyncio.sleep(10)
        servers[0].state = state
        await asyncio.sleep(80)
        servers[0].state = "up"
        await asyncio.sleep(1)
        counts.append(servers[0].num_generated)

    outcome = simulate(job(2, max_in_flight=32), prompts(150), servers, script)
    before_recovery = outcome.result_rows[: len([t for t in outcome.result_times if t < 90])]
    assert set(range(16)) <= set(before_recovery)  # all that were live when it failed
    assert servers[0].num_generated - counts[0] > 0.2 * servers[1].num_generated


def test_when_all_replicas_are_down_the_first_one_back_is_used():
    servers = fleet(4000, 4000)

    async def script():
        for server in servers:
            await asyncio.sleep(2)
            server.state = "dead"
        await asyncio.sleep(300)
        servers[0].state = "up"

    assert 300 < simulate(job(2), prompts(60), servers, script).seconds < 400


@pytest.mark.parametrize("state", ["dead", "refusing"])
def test_a_whole_fleet_that_stays_down_stops_the_run(state):
    servers = fleet(4000, 4000)

    async def script():
        await asyncio.sleep(2)
        for server in servers:
            server.state = state

    with pytest.raises(RunStopped, match="gave up after 100 s"):
        simulate(job(2, outage_seconds=100), prompts(60), servers, script)


@pytest.mark.parametrize("has_metrics", [True, False])
def test_refusals_bring_the_load_down_to_what_the_server_takes(has_metrics):
    [server], rows = fleet(4000, has_metrics=has_metrics), prompts(120)
    by_hand = simulate(job(max_in_flight=20), rows, fleet(4000))
    server.max_queued = 20
    assert simulate(job(), rows, [server]).seconds < 1.4 * by_hand.seconds
    assert 0 < server.num_refused < 0.15 * len(server.arrivals)


def test_nothing_is_sent_until_retry_after_has_passed():
    [server] = fleet(4000)

    async def script():
        await asyncio.sleep(2)
        server.state, server.retry_after = "refusing", 45
        await asyncio.sleep(10)
        server.state = "up"

    simulate(job(), prompts(60), [server], script)
    assert server.num_refused
    assert not [time for time in server.arrivals if 8 < time < 47]


@pytest.mark.parametrize("speeds", [(8000, 1000), (500, 8000)], ids=["judge", "generator"])
def test_the_slower_model_sets_the_pace_and_no_queue_grows(speeds):
    split = job(scorer={"servers": [url_of(1)]})
    servers = fleet(*speeds)
    short, long = (
        simulate(split, prompts(200), fleet(*speeds)),
        simulate(split, prompts(400), servers),
    )
    assert long.peak_searches < 1.2 * short.peak_searches
    assert max(server.busy_seconds for server in servers) > 0.97 * long.seconds


def test_the_metrics_of_one_server_behind_a_load_balancer_are_not_believed():
    [server] = fleet(2000)
    page, counters = server._metrics, random.Random(0)
    server._metrics = lambda: (
        page()
        .replace(f"total {server.num_generated}", f"total {counters.random()}")
        .replace(f'"{server.cache.num_blocks}"', '"100"')
    )
    assert simulate(job(), prompts(300), [server]).peak_searches > 12


def test_a_replica_that_is_down_at_the_start_joins_when_it_answers():
    servers = fleet(2000, 2000)
    servers[0].state = "dead"

    async def script():
        await asyncio.sleep(15)
        servers[0].state = "up"

    simulate(job(2, max_in_flight=32), prompts(100), servers, script)
    assert servers[0].num_generated > servers[1].num_generated / 2


def test_a_response_longer_than_the_time_out_gets_through_on_some_replica():
    servers = fleet(100, 100, has_metrics=False)
    sampling = job(2, timeout_seconds=60.0) | {"scorer": [], "search": {"strategy": "best_of_n"}}
    assert simulate(sampling, prompts(1), servers).seconds < 1000  # the response takes 130


def test_a_spell_of_refusals_does_not_leave_the_load_low():
    [server] = fleet(4000)
    steady = simulate(job(), prompts(100), fleet(4000))

    async def script():
        for seconds, state in ((8, "refusing"), (60, "up")):
            await asyncio.sleep(seconds)
            server.state = state

    assert simulate(job(), prompts(100), [server], script).seconds < 60 + 1.1 * steady.seconds


def test_searches_that_reuse_nothing_leave_the_cache_to_the_server():
    [server] = fleet(2000, cache_tokens=10_000)
    sampling = job() | {"scorer": [], "search": {"strategy": "best_of_n", "budget": 16}}
    simulate(sampling, prompts(30, 700), [server])
    assert server.peak_sequences >= 64  # by their final size, one search would fill the cache
