"""One run's results all come from one model."""

import json

import pytest
from aiohttp import web

import loomwork
from loomwork.clients.identity import weights_name
from tests.support.helpers import run
from tests.support.toy_server import ToyServer, error
from tests.support.toy_service import ToyService

ROWS = [f"row {i}" for i in range(6)]
FIRST = {"owned_by": "vllm", "root": "/home/alice/Tuned"}
OTHER = FIRST | {"root": "org/Base"}


def job_for(toy, **generator):
    return toy.job(search={"budget": 2}, generator={"max_in_flight": 1} | generator)


def swap_midway(toy, proxy, card, fault):
    """The swap comes between two requests, and the second gets `fault`."""

    def on_call(call):
        if b"row 3|" not in call.content:
            return None
        toy.card, toy.log_odds, proxy.fault = card, lambda text: 9.0, lambda call: None
        return fault

    proxy.fault = on_call


async def check_stop_and_resume(toy, proxy, folder, swap, message):
    toy.card, log_odds = FIRST, toy.log_odds
    expected = await run(job_for(toy), ROWS)
    swap()
    with pytest.raises(loomwork.RunStopped, match=message):
        await run(job_for(toy), ROWS, folder)
    toy.card, toy.log_odds, toy.fault = FIRST, log_odds, None
    assert await run(job_for(toy), ROWS, folder) == expected


@pytest.mark.parametrize(
    ("card", "fault", "message"),
    [
        ({"id": "other"}, "hang up", "serves other: not toy"),
        ({"id": "other"}, 404, "serves other: not toy"),
        (OTHER, "hang up", "weights Base, not Tuned"),
        (OTHER, 503, "weights Base, not Tuned"),
        (FIRST | {"quantize": "4bit"}, 502, "loads toy otherwise"),
        (FIRST | {"max_model_len": 9}, 400, "context of 9"),
    ],
)
async def test_a_server_that_comes_back_with_another_model_stops_the_run(
    toy, proxy, tmp_path, card, fault, message
):
    await check_stop_and_resume(
        toy, proxy, tmp_path, lambda: swap_midway(toy, proxy, card, fault), message
    )


async def test_a_swap_is_noticed_though_no_request_fails(toy, proxy, hurry, tmp_path):
    hurry(trust_seconds=0)
    await check_stop_and_resume(
        toy, proxy, tmp_path, lambda: swap_midway(toy, proxy, OTHER, 429), "weights Base"
    )


async def test_a_reply_from_another_model_is_not_used_but_an_alias_is(toy, proxy, tmp_path):
    async def renamed(request, body):
        if "row 3|" in json.dumps(body):
            toy.card, toy.log_odds = {"id": "other"}, lambda text: 9.0
        return web.json_response(toy.reply(body) | {"model": toy.card.get("id", "an alias")})

    await check_stop_and_resume(
        toy, proxy, tmp_path, lambda: setattr(toy, "fault", renamed), "serves other"
    )
    assert loomwork.read_status(tmp_path)["rows"]["failed"] == 0


class Gateway(ToyService):
    """Its list stays the same, whichever model answers."""

    answering = "toy-2024"

    async def _handle(self, request):
        if b"fall back" in await request.read():
            self.answering = "other"
        reply = await super()._handle(request)
        if reply.status != 200:
            return reply
        return web.json_response(json.loads(reply.text) | {"model": self.answering})


@pytest.mark.parametrize("is_listed", [True, False])
async def test_a_gateway_that_falls_back_on_another_model_is_not_used(tmp_path, is_listed):
    async with Gateway(["chat"]).running() as gateway:
        gateway.listing = gateway.listing if is_listed else None
        job, rows = gateway.job(model="toy"), ["Go:", "fall back"]
        await run(job, rows[:1], tmp_path)
        with pytest.raises(loomwork.RunStopped, match="weights other, not toy-2024"):
            await run(job, rows, tmp_path)
        with pytest.raises(loomwork.JobError, match="this run's are toy-2024"):
            await run(job, rows, tmp_path)
        assert len(await run(gateway.job(model="toy", weights="any"), rows, tmp_path)) == 2


async def test_a_model_that_a_router_stops_listing_is_waited_for(hurry):
    class Router(ToyService):
        num_left = 8

        async def _handle(self, request):
            if 0 < self.num_left < 8 or (self.num_left and b"away" in await request.read()):
                self.num_left -= 1
                others = web.json_response({"data": [{"id": "other"}]})
                return error(503, "no backend") if request.method == "POST" else others
            return await super()._handle(request)

    async with Router(["chat"]).running() as router:
        [record] = await run(router.job(), ["away"])
    assert (record["status"], router.num_left) == ("ok", 0)


async def test_a_replica_with_other_weights_is_refused_at_the_start_and_left_out_later(
    toy, proxy, caplog
):
    async with ToyServer().running() as second:
        toy.card, second.card = FIRST, OTHER
        job = job_for(toy, servers=[toy.url, second.url])
        with pytest.raises(loomwork.JobError, match="weights Base, but this run's are Tuned"):
            await run(job, ROWS)
        second.card = FIRST | {"root": "org/Tuned"}
        expected = await run(job, ROWS)

        def swap(call):
            if b"|" in call.content and b"row" in call.content:
                toy.card, toy.log_odds, proxy.fault = OTHER, lambda text: 9.0, lambda call: None
                return 502
            return None

        proxy.fault = swap
        assert await run(job, ROWS) == expected
    assert "weights Base, not Tuned" in caplog.text


async def test_a_resume_needs_the_same_weights_wherever_they_are(toy, tmp_path):
    out, toy.card = tmp_path / "out", FIRST
    await run(job_for(toy), ROWS[:1], out)
    for count, card in enumerate([{}, FIRST | {"root": "org/Tuned"}, {"root": "toy"}], 2):
        async with ToyServer().running() as moved:
            moved.card = card
            await run(job_for(moved), ROWS[:count], out)
    by_name = job_for(toy)
    by_name["scorer"][0] |= {"model": "toy", "servers": [toy.url + "/v1"]}
    await run(by_name, ROWS[:5], out)
    toy.card = OTHER
    for job in (by_name, job_for(toy)):
        with pytest.raises(loomwork.JobError, match=r"weights Base.*generator\.weights=any"):
            await run(job, ROWS, out)
    loomwork.export(out, "rows", tmp_path / "rows.jsonl", keep=["cut-off"])
    assert not [f for f in tmp_path.rglob("*.*") if b"alice" in f.read_bytes()]
    assert len(await run(job_for(toy, weights="any"), ROWS, out)) == len(ROWS)


@pytest.mark.parametrize(
    "source", ["org/A-1b", "/data/A-1b/", "A-1b", "/c/hub/models--org--A-1b/snapshots/12ab"]
)
def test_weights_are_known_by_the_end_of_their_path(source):
    assert weights_name(source) == "A-1b"
