"""The installed command against the stand-in server."""

import asyncio
import json
import os
import pty
import signal
from asyncio.subprocess import PIPE
from contextlib import suppress

import pytest

import loomwork
from tests.support.helpers import LOOMWORK, read_lines, write_rows
from tests.support.toy_server import reciting


@pytest.fixture
def start(toy, tmp_path):
    def start(prompts, *flags, **options):
        rows = write_rows(tmp_path / "in.jsonl", prompts)
        arguments = ["run", rows, "--out", tmp_path / "out", "--server", toy.url]
        arguments += ["--question", "Good?", "--set", "generator.max_tokens=40", *flags]
        options = {"stdout": PIPE, "stderr": PIPE} | options
        return asyncio.create_subprocess_exec(LOOMWORK, *arguments, **options)

    return start


async def finish(starting):
    process = await starting
    stdout, stderr = await process.communicate()
    return process.returncode, stdout.decode(), stderr.decode()


def command(*arguments, **options):
    return asyncio.create_subprocess_exec(LOOMWORK, *arguments, stdout=PIPE, stderr=PIPE, **options)


def status(*arguments):
    return finish(command("status", *arguments))


async def test_from_a_pipe_to_a_pipe(toy, tmp_path):
    toy.write = reciting("P", "ok")
    job = ["run", "-", "--server", toy.url, "--strategy", "best_of_n", "--repeat", "2"]
    job += ["--set", "input.chat=false", "--out", tmp_path / "out"]
    dry = await command(*job, "--set", "input.format=csv", "--dry-run", stdin=PIPE)
    stdout, _ = await dry.communicate(b"Prompt;id\nP;007\n")
    assert stdout.decode().startswith("=== row 0: generator (toy)\nP\n\n=== 1 rows, each 2 times")
    assert not (tmp_path / "out").exists()

    process = await command(*job, "--stream", stdin=PIPE)
    process.stdin.write(b'{"prompt": "P", "id": "007"}\n')
    while json.loads(await process.stdout.readline())["event"] != "result":
        pass  # the pipe is still open
    process.stdin.close()
    await process.communicate()
    assert (process.returncode, loomwork.read_status(tmp_path / "out")["state"]) == (0, "done")

    export = command("export", tmp_path / "out", "--format", "rows", "--to", "-", "--dedupe")
    code, stdout, stderr = await finish(export)
    assert (code, json.loads(stdout)["id"], json.loads(stdout)["response"]) == (0, "007", "ok")
    assert "left out 1 seen before" in stderr


async def test_stdout_carries_events_and_nothing_else(start, tmp_path):
    assert (await finish(start(["a", "b"], "--limit", "1")))[:2] == (0, "")
    code, stdout, stderr = await finish(start(["a", "b"], "--stream"))
    events = [json.loads(line) for line in stdout.splitlines()]
    assert code == 0
    assert {(e["event"], e["row"]) for e in events} == {("node", 1), ("best", 1), ("result", 1)}
    assert events[-1] == {"event": "result"} | read_lines(tmp_path / "out/results.jsonl")[1]
    assert "2/2 rows" in stderr


async def test_failed_rows_give_status_1_and_status_says_why(start, tmp_path):
    assert (await finish(start(["a", ""])))[0] == 1
    assert (await finish(start(["a", ""])))[0] == 1
    assert "row 1: the prompt is empty" in (await status(tmp_path / "out"))[1]
    found = json.loads((await status(tmp_path / "out", "--json"))[1])
    assert (found["state"], found["rows"]["ok"], found["rows"]["failed"]) == ("done", 1, 1)
    assert (found["job"]["generator"]["model"], found["job"]["input"]["chat"]) == ("toy", True)


async def test_a_mistake_gives_status_2_and_no_traceback(start, tmp_path):
    code, _, stderr = await finish(start(["a"], "--set", "search.budgte=1"))
    assert (code, stderr) == (
        2,
        "error: search: unknown setting 'budgte'; did you mean 'budget'?\n",
    )
    assert (await status(tmp_path))[0] == 2


@pytest.mark.parametrize(
    ("signum", "code"), [(signal.SIGINT, 130), (signal.SIGTERM, 75), (signal.SIGKILL, -9)]
)
async def test_a_signal_loses_no_row(toy, start, tmp_path, signum, code):
    prompts = [f"P{i}" for i in range(150)]
    process = await start(prompts, "--stream", "--set", "generator.max_in_flight=32")
    while (event := json.loads(await process.stdout.readline()))["event"] != "result":
        pass
    process.send_signal(signum)
    stdout, stderr = await process.communicate()
    assert process.returncode == code
    if signum != signal.SIGKILL:
        num_announced = 1 + stdout.count(b'"event":"result"')
        assert num_announced == len(read_lines(tmp_path / "out/results.jsonl"))
    assert b"Traceback" not in stderr
    assert (await finish(start(prompts)))[0] == 0
    records = read_lines(tmp_path / "out/results.jsonl")
    assert sorted(record["row"] for record in records) == list(range(150))
    assert {"event": "result"} | records[0] == event


async def test_a_closed_stdout_stops_the_run(start):
    reader, writer = os.pipe()
    os.close(reader)
    process = await start(["a"], "--stream", stdout=writer)
    os.close(writer)
    _, stderr = await process.communicate()
    assert process.returncode == 75
    assert b"cannot write events to stdout" in stderr


async def test_a_stalled_reader_does_not_block_a_stop(toy, start):
    reader, writer = os.pipe()
    process = await start([f"P{i}" for i in range(5000)], "--stream", stdout=writer)
    num_requests = 0
    while num_requests != (num_requests := len(toy.requests)) or not num_requests:  # noqa: ASYNC110
        await asyncio.sleep(1)
    process.terminate()
    try:
        assert await asyncio.wait_for(process.wait(), 60) == 75
    finally:
        os.close(reader)
        os.close(writer)


async def test_the_key_reaches_the_server_and_no_file(toy, start, tmp_path):
    environment = os.environ | {"LOOMWORK_API_KEY": "s3cret", "OPENAI_API_KEY": "other"}
    code, _, stderr = await finish(start(["a"], env=environment))
    assert code == 0
    assert {headers["Authorization"] for headers in toy.headers} == {"Bearer s3cret"}
    assert "s3cret" not in stderr
    assert not any(b"s3cret" in path.read_bytes() for path in (tmp_path / "out").iterdir())


async def test_the_live_display_shows_model_text_as_text(toy, start):
    toy.write = reciting("a", "[red]x\x1b]0;pwned\x07")
    toy.fault = lambda request, body: asyncio.sleep(0.3)
    screen, terminal = pty.openpty()
    flags = ["--set", "input.chat=false", "--set", "generator.max_in_flight=4"]
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "100"}
    process = await start(["a"] * 8, *flags, stderr=terminal, env=environment)
    os.close(terminal)

    def read_screen():
        shown = b""
        with suppress(OSError), os.fdopen(screen, "rb", buffering=0) as file:
            while chunk := file.read(4096):
                shown += chunk
        return shown.decode()

    shown = await asyncio.to_thread(read_screen)
    assert await process.wait() == 0
    for text in ("/8 rows", "nodes/s", "tokens/s", " left", r"[red]x\x1b]0;pwned\x07"):
        assert text in shown
    assert "\x1b]0;" not in shown
