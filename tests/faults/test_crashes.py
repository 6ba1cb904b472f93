"""However a run is ended, it resumes to the results of one that never was."""

import asyncio
import os
import random
import signal
import subprocess

import pytest

import loomwork
from tests.support.forks import start, status_of
from tests.support.helpers import MODEL, read_lines, write_rows

PROMPTS = [f"Row {i}, 日本語" if i % 40 else "" for i in range(240)]  # the empty ones fail
# Each takes a model's start, so a thorough check sets more.
NUM_MODEL_KILLS = int(os.environ.get("LOOMWORK_TEST_MODEL_KILLS", "1"))


def command(tmp_path, out, prompts, *flags):
    rows = tmp_path / "in.jsonl"
    if not rows.exists():
        write_rows(rows, prompts)
    sizes = ["generator.step_tokens=4", "generator.max_tokens=12", "generator.max_in_flight=8"]
    return ["run", rows, "--out", tmp_path / out, *(f"--set={each}" for each in sizes), *flags]


@pytest.fixture
def on_toy(toy, tmp_path):
    flags = ["--server", toy.url, "--question", "A?", "--set=search.budget=6"]
    return lambda out, **options: start(
        command(tmp_path, out, PROMPTS, *flags), tmp_path / "stderr", **options
    )


def check_same(folder, unbroken):
    lines = sorted(read_lines(folder / "results.jsonl"), key=lambda record: record["row"])
    assert lines == list(loomwork.read_results(folder)) == list(loomwork.read_results(unbroken))
    for row in (record["row"] for record in lines if record["status"] == "ok"):
        assert loomwork.read_tree(folder, row) == loomwork.read_tree(unbroken, row)
    assert not list(folder.glob("*edited*"))
    assert "starts again" not in (folder / "run.log").read_text()


async def after_requests(toy, count, process):
    """By the server's work and not by the clock, so that any machine is stopped in mid-run."""
    toy.requests.clear()
    while len(toy.requests) < count and process.is_alive():  # noqa: ASYNC110
        await asyncio.sleep(0.002)


async def test_fifty_kills_at_random_moments_and_some_sigterms(toy, tmp_path, on_toy):
    assert await status_of(on_toy("unbroken")) == 1
    rng, num_requests, sizes = random.Random(0), len(toy.requests), set()
    for signum in [signal.SIGKILL] * 50 + [signal.SIGTERM] * 4:
        process = on_toy("broken")
        is_at_the_start = signum == signal.SIGKILL and rng.random() < 0.3
        if not is_at_the_start:
            await after_requests(toy, 4 + rng.randrange(num_requests // 30), process)
        await asyncio.sleep(rng.random() * 0.03)
        os.kill(process.pid, signum)
        assert await status_of(process) == (-9 if signum == signal.SIGKILL else 75)
        if (path := tmp_path / "broken/results.jsonl").exists():
            sizes.add(size := path.stat().st_size)
            os.truncate(path, max(0, size - rng.choice([0, 0, 1, 200])))  # a torn last line
    assert len(sizes) > 10
    assert await status_of(on_toy("broken")) == 1
    check_same(tmp_path / "broken", tmp_path / "unbroken")


async def test_a_disk_that_fills_at_any_point_stops_the_run_for_a_resume(tmp_path, on_toy):
    assert await status_of(on_toy("unbroken")) == 1
    size = (tmp_path / "unbroken/results.jsonl").stat().st_size
    for share in (0.02, 0.3, 0.5, 0.7, 0.9):
        assert await status_of(on_toy("broken", max_file_bytes=int(share * size))) == 75
        assert "Traceback" not in (tmp_path / "stderr").read_text()
    assert await status_of(on_toy("broken")) == 1
    check_same(tmp_path / "broken", tmp_path / "unbroken")


async def test_a_real_model_process_that_is_killed_is_started_again(tmp_path):
    from transformers import AutoTokenizer

    from tests.support.tiny_models import save_tiny

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    save_tiny(tmp_path / "model", "llama", tokenizer, vocab_size=len(tokenizer))
    flags = ["--model", tmp_path / "model", "--strategy", "best_of_n", "--set=input.chat=false"]
    flags += ["--set=generator.temperature=0", "--set=generator.dtype=float32"]
    prompts = [f"Row {i}" for i in range(200 * NUM_MODEL_KILLS)]
    results, rng, killed = tmp_path / "broken/results.jsonl", random.Random(0), set()

    def begin(out):
        return start(command(tmp_path, out, prompts, *flags), tmp_path / "stderr")

    def children(process):
        return subprocess.run(["pgrep", "-P", str(process.pid)], capture_output=True).stdout.split()

    process, size = begin("broken"), 0
    while len(killed) < NUM_MODEL_KILLS:
        await asyncio.sleep(0.01)
        if not process.is_alive():  # after several deaths in a row, a run gives up
            assert process.exitcode == 75
            process = begin("broken")
        elif results.exists() and results.stat().st_size > size:
            await asyncio.sleep(rng.random() * 0.1)
            for pid in set(children(process)) - killed:
                os.kill(int(pid), signal.SIGKILL)
                killed.add(pid)
            await asyncio.sleep(0.5)  # for the replies that had come
            size = results.stat().st_size
    assert await status_of(process) == 0
    assert "restarted" in (tmp_path / "broken/run.log").read_text()
    assert await status_of(begin("unbroken")) == 0
    found, expected = (
        [(each["row"], each["results"][0]["text"]) for each in loomwork.read_results(tmp_path / n)]
        for n in ("broken", "unbroken")
    )
    assert found == expected
    assert len(results.read_bytes().splitlines()) == len(prompts)
