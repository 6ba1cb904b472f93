"""No secret reaches a file, a log or a page, even if a server repeats it."""

import asyncio
import base64
import json
import os
import re
from asyncio.subprocess import PIPE

import aiohttp
import pytest
from aiohttp import web

import loomwork
from loomwork.servers.viewer.server import viewing
from tests.support.helpers import LOOMWORK
from tests.support.launching import run_command

# In halves, since a file of the run may hold neither, however the middle is escaped.
SECRET = 's3cret/"&hunter2'
LOGIN = "me:s3cret-proxy"
SIGNS = ("s3cret", "hunter2", base64.b64encode(LOGIN.encode()).decode())


async def test_secrets_are_in_no_output(toy, proxy, tmp_path):
    (tmp_path / "key").write_text(f"{SECRET}-file")
    # The name is never looked up: the toy is reached through the proxy that the environment names.
    through = proxy.url.replace("//", f"//{LOGIN}@")
    variables = {"LOOMWORK_API_KEY": SECRET, "TEAM": f"team-{SECRET}"}
    variables |= {"http_proxy": through, "no_proxy": "", "NO_PROXY": ""}
    job = toy.job(
        generator={"servers": ["http://toy.invalid"], "headers": {"X-Team": "${TEAM}"}},
        scorer={"servers": [proxy.url], "api_key_file": str(tmp_path / "key")},
        search={"budget": 2},
        metrics={"port": 0},
    )
    shown, sent, out = [], set(), tmp_path / "out"
    has_begun, may_go_on = asyncio.Event(), asyncio.Event()

    def echo(call):
        sent.update(call.headers.values())
        if b"first|" in call.content or b'"second"' in call.content:
            text = json.dumps(dict(call.headers)).replace("/", r"\/")
            return web.Response(status=400, text=" ".join(text.split(", ")[::-1]))
        return None

    async def hold(request, body):
        if "third|" in json.dumps(body):
            has_begun.set()
            await may_go_on.wait()

    async def start(*command):
        options = {"stdout": PIPE, "stderr": PIPE, "env": os.environ | variables}
        return await asyncio.create_subprocess_exec(*command, **options)

    async def finish(process):
        shown.extend(await process.communicate())
        return process.returncode

    async def fetch(url):
        async with aiohttp.request("GET", url, raise_for_status=True) as response:
            shown.append(await response.read())

    proxy.fault, toy.fault = echo, hold
    command = run_command(tmp_path, job, prompts=["third", "first", "second"])
    running = await start(*command, "--stream")
    shown.append(line := await running.stderr.readline())
    await has_begun.wait()
    await fetch(f"http://127.0.0.1:{int(re.search(rb'port=([0-9]+)', line)[1])}/metrics")
    may_go_on.set()
    assert await finish(running) == 1
    others = [await start(*command, "--dry-run"), await start(LOOMWORK, "status", out, "--json")]
    assert [await finish(process) for process in others] == [0, 0]
    loomwork.export(out, "rows", out / "export.jsonl", keep=["cut-off"])
    async with viewing(out, 0) as url:
        for page in ("status", "rows", "rows/0", "rows/1", "rows/2"):
            await fetch(f"{url}api/{page}")

    assert {f"Bearer {SECRET}", f"Bearer {SECRET}-file", f"team-{SECRET}"} <= sent
    assert f"Basic {SIGNS[-1]}" in sent
    assert (out / "results.jsonl").read_text().count("<key>") == 4
    assert list(out.glob("*.md"))
    for content in [*shown, *(path.read_bytes() for path in out.iterdir())]:
        assert not [sign for sign in SIGNS if sign.encode() in content]


@pytest.mark.parametrize(
    "fields", [{"api_key": SECRET}, {"extra_headers": {"X-Api-Key": SECRET}}, {"hf_token": SECRET}]
)
def test_a_key_typed_in_extra_body_is_refused_without_being_repeated(fields):
    def load(fields):
        loomwork.load_job(
            {"generator": {"extra_body": fields}, "search": {"strategy": "best_of_n"}}
        )

    load({"eos_token": "</s>", "prompt_cache_key": "a", "guided_json": {"password": {}}})
    with pytest.raises(loomwork.JobError, match="would be stored") as raised:
        load(fields)
    assert "s3cret" not in str(raised.value)
