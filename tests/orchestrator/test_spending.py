import asyncio
import logging
import re

import aiohttp
import pytest
from aiohttp import web
from prometheus_client.parser import text_string_to_metric_families

import loomwork
from loomwork import JobError, RunStopped
from loomwork.terminal.status import describe
from tests.support.helpers import run

ROWS = [f"row {i}" for i in range(12)]
PRICES = {"prompt_price": 2.0, "generated_price": 10.0}


def spent(folder):
    return loomwork.read_status(folder)["models"]["toy"]


def cost_of(usage):
    return (2 * usage["prompt_tokens"] + 10 * usage["generated_tokens"]) / 1e6


async def test_status_has_the_servers_count_of_tokens_and_their_cost(toy, tmp_path):
    await run(toy.job(), ROWS[:3], tmp_path)
    assert spent(tmp_path)["cost"] is None
    await run(toy.job(generator=PRICES), ROWS, tmp_path)
    usage = spent(tmp_path)
    assert usage["prompt_tokens"] + usage["generated_tokens"] == toy.num_tokens
    assert usage["cost"] == pytest.approx(cost_of(usage))
    assert f"cost {usage['cost']:.4f}" in describe(loomwork.read_status(tmp_path))


@pytest.mark.parametrize("cap", ["tokens", "cost"])
async def test_a_cap_stops_the_run_and_a_higher_one_resumes_it(toy, tmp_path, cap):
    rows = [f"{row} " + "x" * 30 for row in ROWS]
    whole = await run(toy.job(generator=PRICES), rows, tmp_path / "whole")
    full = {"tokens": toy.num_tokens, "cost": spent(tmp_path / "whole")["cost"]}[cap]
    limit = type(full)(full / 2)
    toy.num_tokens, out = 0, tmp_path / "capped"
    capped = toy.job(generator=PRICES, limits={cap: limit})
    with pytest.raises(RunStopped, match=f"would pass limits.{cap}"):
        await run(capped, rows, out)
    used = {"tokens": toy.num_tokens, "cost": spent(out)["cost"]}[cap]
    assert 0.9 * limit < used <= limit
    with pytest.raises(RunStopped):
        await run(capped, rows, out)
    assert await run(toy.job(generator=PRICES, limits={cap: 2 * full}), rows, out) == whole
    # Only the checks at each start were paid for twice.
    assert spent(out)["cost"] < 1.1 * spent(tmp_path / "whole")["cost"]


async def test_a_cap_on_cost_needs_a_price(toy):
    with pytest.raises(JobError, match="needs a model with a prompt_price"):
        await run(toy.job(limits={"cost": 1.0}), ROWS)
    assert not toy.requests


async def test_prometheus_sees_a_live_run(toy, caplog):
    caplog.set_level(logging.INFO, "loomwork")
    job = toy.job(generator=PRICES | {"max_in_flight": 2}, metrics={"port": 0})
    events = loomwork.stream(job, [{"prompt": row} for row in ROWS])
    while (await anext(events))["event"] != "result":
        pass
    toy.fault = lambda request, body: asyncio.Event().wait()
    [port] = re.findall(r"serving /metrics host='127.0.0.1' port=(\d+)", caplog.text)
    async with aiohttp.request("GET", f"http://127.0.0.1:{port}/metrics") as response:
        families = text_string_to_metric_families(await response.text())
    with pytest.raises(JobError, match="cannot serve metrics"):
        await run(toy.job(metrics={"port": int(port)}), ROWS)
    await events.aclose()
    seen = {(s.name, *s.labels.values()): s.value for family in families for s in family.samples}
    assert seen["loomwork_input_rows",] == len(ROWS)
    assert 1 <= seen["loomwork_rows", "ok"] < len(ROWS)
    assert seen["loomwork_nodes_total",] >= 12
    assert seen["loomwork_cost_total", "toy"] > 0
    assert seen["loomwork_server_up", "toy", toy.url] == 1
    assert seen["loomwork_server_in_flight_limit", "toy", toy.url] == 2


async def test_replies_that_are_charged_for_and_retried_cannot_run_past_a_cap(toy):
    async def unusable(request, body):
        if body["max_tokens"] > 1 or toy.num_tokens > 2000:
            reply = toy.reply(body)
            reply["usage"]["prompt_tokens"] += 3000
            return web.json_response(reply | {"choices": []})
        return None

    toy.fault = unusable
    with pytest.raises(RunStopped, match=r"limits\.tokens"):
        await run(toy.job(limits={"tokens": 10_000}), ROWS)


async def test_a_price_on_a_role_that_shares_a_model_is_not_ignored(toy):
    named = {"model": "toy", "servers": [toy.url]}
    with pytest.raises(JobError, match="so set generated_price there"):
        await run(toy.job(generator=named, scorer=named | PRICES), ROWS)
