import asyncio
import itertools
import json

import pytest
from aiohttp import web

from loomwork.clients.connect import connect
from loomwork.clients.errors import JobError, RequestRejected, RunStopped
from loomwork.clients.http import Transport, open_session
from loomwork.clients.monitor import Monitor
from loomwork.clients.pool import Patience
from loomwork.clients.requests import Readout, Sampling
from loomwork.clients.tasks import background
from tests.support.helpers import run
from tests.support.toy_server import NO, YES, ToyServer, error

QUICK = Patience(timeout_seconds=0.5, first_delay_seconds=0.001, max_delay_seconds=0.002)
READOUT = Readout((YES, NO))


@pytest.fixture
async def connected():
    async with open_session() as session:
        yield lambda *urls, patience=QUICK, key="", name="toy": connect(
            name, [Transport(session, url, key) for url in urls], patience
        )


async def misbehave(kind, toy, request, body):
    text = json.dumps(reply := toy.reply(body))
    top = reply["choices"][0]["logprobs"]["top_logprobs"][0]
    match kind:
        case int():
            return error(kind, "busy")
        case "silence":
            await asyncio.Event().wait()
        case "hang up":
            request.transport.close()
        case "html":
            return web.Response(text="<html>Welcome</html>")
        case "cut short":
            return web.Response(text=text[:50])
        case "too few choices":
            reply["choices"].pop()
        case "token missing":
            top.popitem()
        case value:
            top[f"token_id:{YES}"] = float(value)
    return web.json_response(reply)


@pytest.mark.parametrize(
    "kind",
    [
        *(429, 500, 503, "silence", "hang up", "html", "cut short"),
        *("too few choices", "token missing", "nan", "-9999"),
    ],
)
async def test_a_fault_is_retried_and_never_becomes_a_score(toy, connected, kind):
    model = await connected(toy.url)
    expected = await model.read(["a", "b"], READOUT)

    async def once(request, body):
        toy.fault = None
        return await misbehave(kind, toy, request, body)

    toy.fault = once
    assert await model.read(["a", "b"], READOUT) == expected
    assert toy.prompts(judged=True).count("b") == 3


@pytest.mark.parametrize("kind", [503, 500, 400, "html"])
async def test_an_outage_blames_no_request_and_ends_in_a_resumable_stop(toy, connected, kind):
    model = await connected(toy.url, patience=Patience(5, 0.5, 0.001, 0.002))
    toy.fault = lambda request, body: misbehave(kind, toy, request, body)
    with pytest.raises(RunStopped, match="gave up"):
        await model.read(["a"], READOUT)


@pytest.mark.parametrize("status", [500, 403, 429])
async def test_a_request_that_alone_breaks_a_working_server_is_rejected(toy, connected, status):
    async def poisoned(request, body):
        return error(status, "Request too large: crash") if "poison" in body["prompt"] else None

    toy.fault = poisoned
    model = await connected(toy.url)
    with pytest.raises(RequestRejected, match="crash"):
        await model.read(["poison"], READOUT)
    with pytest.raises(RequestRejected, match="crash"):
        await model.tokenizer.encode("breaks the tokenizer")


async def test_a_slow_request_gets_longer_each_time(toy, connected):
    toy.fault = lambda request, body: asyncio.sleep(0.3)
    model = await connected(toy.url, patience=Patience(0.1, 20, 0.001, 0.002))
    assert len(await model.read(["a"], READOUT)) == 1
    assert len(toy.requests) > 1


@pytest.mark.parametrize(("seconds", "num_requests"), [(0.6, 1), (60, 2)], ids=["slow", "lost"])
async def test_a_working_server_is_waited_for_but_not_for_ever(
    toy, connected, seconds, num_requests
):
    async def once(request, body):
        toy.fault = None
        await asyncio.sleep(seconds)

    toy.fault, toy.tokens_generated = once, itertools.count().__next__
    model = await connected(toy.url, patience=Patience(0.25, 20, 0.001, 0.002))
    async with background(Monitor(model.pool, model.pool.replicas[0], lambda: None).run()):
        await model.read(["a"], READOUT)
    assert len(toy.requests) == num_requests


async def test_work_moves_on_from_a_dead_replica(toy, connected):
    async with ToyServer().running() as doomed:
        model = await connected(doomed.url, toy.url)
    assert len(await model.read(["a"], READOUT)) == 1
    assert [replica.is_up for replica in model.pool.replicas] == [False, True]


async def test_a_wrong_key_stops_at_once_and_is_not_repeated(toy, connected):
    async def refuse(request, body):
        return error(401, f"bad key {request.headers['Authorization']}")

    toy.fault = refuse
    with pytest.raises(JobError, match="bad key Bearer <key>"):
        await (await connected(toy.url, key="s3cret")).read(["a"], READOUT)
    assert toy.prompts(judged=True).count("a") == 1


async def test_a_redirect_is_not_followed(toy, connected):
    async with ToyServer().running() as other:

        async def redirect(request, body):
            return web.Response(status=307, headers={"Location": f"{other.url}/v1/completions"})

        toy.fault = redirect
        with pytest.raises(JobError, match="307"):
            await (await connected(toy.url)).read(["a"], READOUT)
        assert not other.requests


async def test_mistakes_are_named_at_the_start(toy, connected):
    with pytest.raises(JobError, match="serves toy: not other"):
        await connected(toy.url, name="other")
    async with ToyServer().running() as gone:
        pass
    with pytest.raises(JobError, match="cannot use the server"):
        await connected(gone.url)


async def test_a_server_that_ignores_our_fields_is_refused(toy, connected):
    async def without_ids(request, body):
        reply = toy.reply(body)
        del reply["choices"][0]["token_ids"]
        return web.json_response(reply)

    toy.fault = without_ids
    with pytest.raises(JobError, match=r"cannot do this job.*no token ids"):
        await (await connected(toy.url)).check(Sampling())


async def test_requests_avoid_the_fields_that_harm_vllm(toy, connected):
    model = await connected(toy.url)
    await model.sample(["a"], Sampling(n=2, temperature=0, stop=tuple("vwxyz")))
    await model.read(["a"], READOUT)
    for body in toy.requests:
        assert not body.keys() & {"seed", "priority", "echo", "prompt_logprobs", "n"}
        assert body["logprobs"] == 0
    assert toy.requests[0]["stop"] == list("vwxy")


async def test_a_batch_that_a_gateway_gives_up_on_is_split(toy):
    async def impatient(request, body):
        return error(504, "timed out") if len(body["prompt"]) > 4 else None

    toy.fault = impatient
    records = await run(toy.job(search={"budget": 2}), [f"row {i}" for i in range(8)])
    assert [record["status"] for record in records] == ["ok"] * 8
    assert max(len(body["prompt"]) for body in toy.requests) > 4
