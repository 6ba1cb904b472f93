"""Whatever a server does, a run gives a clean run's records, or stops with none of them wrong."""

import asyncio
import itertools
import random
from contextlib import asynccontextmanager

import pytest
from aiohttp.test_utils import TestServer

import loomwork
from loomwork.clients.errors import RequestRejected
from loomwork.clients.http import Transport, open_session
from loomwork.clients.tasks import gather
from tests.support.faulty_proxy import BROKEN, HANGING, STATUSES, WRONG, FaultyProxy
from tests.support.helpers import run
from tests.support.simulation import simulate, url_of
from tests.support.simulation.server import SimulatedServer
from tests.support.simulation.words import WordModel
from tests.support.toy_readers import ToyClassifier
from tests.support.toy_server import ToyServer, error
from tests.support.toy_service import ToyService

# A control token in a row has to be looked up, so /detokenize is used in mid-run too.
ROWS = [f"row {i} <|end|>" for i in range(2)]
ROUTES = ("models", "tokenize", "detokenize", "generate", "judge", "classify")


@asynccontextmanager
async def behind_proxies(fault, **access):
    """A job that uses every route."""
    async with (
        ToyServer().running() as toy,
        ToyClassifier().running() as classifier,
        FaultyProxy(toy.url).running() as first,
        FaultyProxy(classifier.url).running() as second,
    ):
        toy.url, classifier.url = first.url, second.url
        first.fault = second.fault = fault
        classifier.logits = lambda text: [text.count("c") / 3]
        job = toy.job(generator=access, search={"budget": 4}, input={"chat": True})
        job["scorer"].append(classifier.scorer(**access))
        yield job


@pytest.fixture(scope="module")
def clean():
    """That job's records when there is no fault."""

    async def main():
        async with behind_proxies(lambda call: None) as job:
            return await run(job, ROWS)

    records = asyncio.run(main())
    assert {record["status"] for record in records} == {"ok"}
    return records


async def check_once_on_each_route(kind, clean, **access):
    """The list of models is read in mid-run after a fault, unless that is a 429."""
    left, phase = set(itertools.product(("start", "rows"), ROUTES)), "start"

    def fault(call):
        nonlocal phase
        # Each row's first request asks whether this is a control token.
        phase = "rows" if b'"<|end|>"' in call.content else phase
        if (phase, call.route) in left:
            left.remove((phase, call.route))
            return kind
        return None

    async with behind_proxies(fault, **access) as job:
        assert await run(job, ROWS) == clean, kind
    assert left <= ({("rows", "models")} if kind == 429 else set())


@pytest.mark.parametrize("kinds", [STATUSES, BROKEN, WRONG, HANGING], ids=str)
async def test_a_fault_on_any_route_at_any_time_changes_no_record(hurry, clean, kinds):
    access = {"timeout_seconds": 0.3} if kinds is HANGING else {}
    await gather(check_once_on_each_route(kind, clean, **access) for kind in kinds)


@pytest.mark.parametrize(
    ("kinds", "share"), [([429], 0.9), ([429, 500, 502, 503, *BROKEN, *WRONG], 0.15)]
)
async def test_faults_at_random_change_no_record(hurry, clean, kinds, share):
    rng = random.Random(0)

    def fault(call):
        return rng.choice(kinds) if rng.random() < share else None

    async with behind_proxies(fault) as job:
        assert await run(job, ROWS) == clean


@pytest.mark.parametrize("kind", [400, 500])
async def test_an_erratic_server_is_not_believed_when_it_blames_a_row(toy, proxy, kind):
    expected = await run(toy.job(), ["first", "second"])
    num_left = {b"first": 1, b"second|": 10}

    def fault(call):
        word = next((w for w, count in num_left.items() if count and w in call.content), None)
        if word:
            num_left[word] -= 1
        return word and kind

    proxy.fault = fault
    job = toy.job(generator={"max_in_flight": 1})
    assert await run(job, ["first", "second"]) == expected
    assert not any(num_left.values())


def from_then_on(begins, kind):
    has_begun = False

    def fault(call):
        nonlocal has_begun
        has_begun |= begins(call)
        return kind if has_begun else None

    return fault


@pytest.mark.parametrize("kind", [400, 404, 503, "html", "hang up"])
async def test_an_outage_fails_no_row_and_its_stop_is_resumable(toy, proxy, tmp_path, kind):
    rows, job = [f"row {i}" for i in range(6)], toy.job(search={"budget": 2})
    expected = await run(job, rows)
    proxy.fault = from_then_on(lambda call: b"row 3|" in call.content, kind)
    job["generator"] |= {"outage_seconds": 0.1, "max_in_flight": 2}
    with pytest.raises(loomwork.RunStopped, match="gave up"):
        await run(job, rows, tmp_path)
    done = list(loomwork.read_results(tmp_path))
    assert done == [expected[record["row"]] for record in done]
    proxy.fault = lambda call: None
    assert await run(job, rows, tmp_path) == expected


@pytest.mark.parametrize("kind", [404, 500, 502, "html"])
async def test_a_resume_during_the_outage_is_resumable_too_and_needs_one_replica(
    toy, proxy, tmp_path, kind
):
    await run(toy.job(), ["a"], tmp_path / "old")
    proxy.fault = lambda call: kind
    with pytest.raises(loomwork.RunStopped, match="cannot use the server"):
        await run(toy.job(), "ab", tmp_path / "old")
    with pytest.raises(loomwork.JobError, match="cannot use the server"):
        await run(toy.job(), "ab", tmp_path / "new")
    async with ToyServer().running() as other:
        job = toy.job(generator={"servers": [toy.url, other.url]})
        assert len(await run(job, "ab", tmp_path / "old")) == 2


async def test_a_resume_awaits_its_server_even_if_no_work_was_done(toy, proxy, tmp_path):
    job = toy.job(generator={"outage_seconds": 0.1})
    proxy.fault = from_then_on(lambda call: b"first row" in call.content, 502)
    for message in ("gave up", "cannot use the server"):
        with pytest.raises(loomwork.RunStopped, match=message):
            await run(job, ["first row"], tmp_path)


async def test_many_refused_rows_in_a_row_are_no_outage(hurry):
    class Moderated(ToyService):
        async def _handle(self, request):
            is_flagged = b"bad" in await request.read()
            return error(403, "flagged") if is_flagged else await super()._handle(request)

    async with Moderated(["chat"]).running() as service:
        job = service.job(outage_seconds=0.05, max_in_flight=1)
        records = await run(job, [*["bad"] * 30, "Go:"])
    assert [record["status"] for record in records] == [*["failed"] * 30, "ok"]


async def test_a_port_that_closes_and_opens_again_only_pauses_the_run(toy, proxy, caplog):
    rows = [f"row {i}" for i in range(6)]
    expected, has_begun = await run(toy.job(), rows), asyncio.Event()
    proxy.fault = lambda call: has_begun.set() if b"row 3|" in call.content else None

    async def restart():
        await has_begun.wait()
        await proxy.close()
        while "retrying" not in caplog.text:  # noqa: ASYNC110
            await asyncio.sleep(0.05)
        await proxy.open()

    assert (await gather([run(toy.job(), rows), restart()]))[0] == expected


class Throttling(SimulatedServer):
    retry_seconds = 0

    async def answer(self, path, body):
        if random.random() < 0.9:
            return 429, b"slow down", {"retry-after": str(self.retry_seconds)}
        return await super().answer(path, body)


def simulated_job():
    return {
        "input": {"chat": False},
        "generator": {"servers": [url_of(0)], "max_tokens": 8, "max_in_flight": 1},
        "search": {"strategy": "best_of_n"},
    }


@pytest.mark.parametrize("retry_seconds", [0, 20])
def test_the_default_patience_outlasts_429_to_nine_calls_in_ten(retry_seconds):
    server = Throttling(WordModel())
    server.retry_seconds = retry_seconds
    simulate(simulated_job(), ["a b", "c d"], [server])


@pytest.mark.parametrize("state", ["dead", "refusing", "gone"])
def test_the_default_patience_outlasts_five_minutes_without_the_only_server(state):
    server = SimulatedServer(WordModel())

    async def outage():
        while len(server.arrivals) < 2:  # noqa: ASYNC110
            await asyncio.sleep(0.001)
        server.state = state
        await asyncio.sleep(300)
        server.state = "up"

    simulate(simulated_job(), [f"a {i}" for i in range(4)], [server], outage)
    assert server.state == "up"


@pytest.mark.parametrize("route", ROUTES[:-1])
async def test_a_key_that_is_refused_on_any_route_stops_the_run_at_once(
    toy, proxy, tmp_path, route
):
    proxy.fault = from_then_on(lambda call: call.route == route, 401)
    with pytest.raises(loomwork.JobError, match="401"):
        await run(toy.job(), ROWS, tmp_path)
    assert not list(loomwork.read_results(tmp_path))


@pytest.mark.parametrize(
    ("mark", "message"), [(b'"messages"', "input.chat = false"), (b'"YES"', "cannot do this job")]
)
async def test_what_a_server_always_refuses_at_the_start_is_a_mistake(toy, proxy, mark, message):
    proxy.fault = lambda call: 404 if mark in call.content else None
    with pytest.raises(loomwork.JobError, match=message):
        await run(toy.job(input={"chat": "auto"}), ROWS)


@pytest.mark.parametrize(("kind", "reason"), [(413, "413"), ("endless", "over 2 MiB")])
async def test_what_is_too_large_fails_its_own_row(toy, proxy, kind, reason):
    rows = ["a", "huge", "b"]
    expected = await run(toy.job(), rows)
    proxy.fault = lambda call: kind if b"huge|" in call.content else None
    first, huge, last = await run(toy.job(), rows)
    assert [first, last] == expected[::2]
    assert reason in huge["error"]


async def test_the_local_process_refuses_a_body_over_its_limit(monkeypatch):
    from loomwork.servers import app  # which imports torch

    monkeypatch.setattr(app.wire, "MAX_BODY_BYTES", 1000)
    async with TestServer(app.create_app({}, None, "")) as server, open_session() as session:
        transport = Transport(session, str(server.make_url("")))
        with pytest.raises(RequestRejected, match=r"413.*size 1000"):
            await transport.fetch("/tokenize", {"prompt": "x" * 2000})
