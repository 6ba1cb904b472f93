"""The installed command on real models."""

import json
import re
import shlex
import signal
import sqlite3
import subprocess
from contextlib import closing
from statistics import fmean

import msgspec
import pytest

import loomwork
from tests.support.helpers import (
    LOOMWORK,
    MODEL,
    ROOT,
    metric,
    read_lines,
    wait_until,
    write_rows,
)

NUM_ROWS, STEP, BUDGET = 6, 4, 12
PROMPTS = [f"Tell a story about {i} cats." for i in range(NUM_ROWS)]


def command(tmp_path, *flags):
    settings = [f"generator.step_tokens={STEP}", f"search.budget={BUDGET}", "search.complete=false"]
    settings += ["generator.min_tokens=64", "generator.max_tokens=64", "generator.max_in_flight=8"]
    rows = write_rows(tmp_path / "in.jsonl", PROMPTS)
    arguments = ["run", rows, "--out", tmp_path / "out", "--model", MODEL, "--strategy", "weave"]
    arguments += ["--question", "Is it happy?", *(f"--set={s}" for s in settings), *flags]
    return [LOOMWORK, *arguments]


def start_until_midway(arguments):
    """Until one row is finished, and another has made two of its three expansions."""
    process = subprocess.Popen(
        [*arguments, "--stream"], stdout=subprocess.PIPE, start_new_session=True
    )
    while json.loads(process.stdout.readline())["event"] != "result":
        pass
    while json.loads(process.stdout.readline()).get("node") != 8:
        pass
    return process


def model_process_of(process):
    [pid] = subprocess.check_output(["pgrep", "-P", str(process.pid)]).split()
    return int(pid)


def is_gone(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True).stdout
    return state.strip()[:1] in (b"", b"Z")


def check_every_row_is_there_once(tmp_path, num_rows=NUM_ROWS):
    records = read_lines(tmp_path / "out/results.jsonl")
    assert sorted(record["row"] for record in records) == list(range(num_rows))
    assert {(record["status"], record["nodes"]) for record in records} == {("ok", BUDGET)}


def committed_steps(out):
    """The row, text and token ids of every generated step in the journal."""
    with closing(sqlite3.connect(out / "run.sqlite")) as db:
        replies = db.execute("SELECT row, reply FROM journal").fetchall()
    items = [(row, item) for row, reply in replies for item in msgspec.msgpack.decode(reply)]
    return [(row, item[1], item[2]) for row, item in items if isinstance(item[1], str)]


@pytest.mark.parametrize(
    ("signum", "code"),
    [(signal.SIGKILL, -9), pytest.param(signal.SIGINT, 130, marks=pytest.mark.slow)],
)
def test_a_killed_run_leaves_no_process_and_resumes(tmp_path, signum, code):
    out = tmp_path / "out"
    with start_until_midway(command(tmp_path)) as process:
        model_pid = model_process_of(process)
        process.send_signal(signum)
        process.communicate()
    assert process.returncode == code
    wait_until(lambda: is_gone(model_pid))
    steps = committed_steps(out)
    assert steps

    subprocess.run(command(tmp_path), check=True)
    check_every_row_is_there_once(tmp_path)
    for row, text, _ in steps:  # sampled afresh, these would be other texts
        assert text in [node["text"] for node in loomwork.read_tree(out, row)["nodes"]]


def test_committed_replies_are_not_paid_for_again(tmp_path, server_url):
    arguments = command(tmp_path, "--server", server_url)
    with start_until_midway(arguments) as process:
        process.kill()
    wait_until(lambda: not metric(server_url, "num_requests_running"))
    journalled = sum(len(token_ids) for _, _, token_ids in committed_steps(tmp_path / "out"))
    finished = loomwork.read_status(tmp_path / "out")["usage"]["generated_tokens"]
    before = metric(server_url, "generation_tokens_total")

    subprocess.run(arguments, check=True)
    check_every_row_is_there_once(tmp_path)
    owed = NUM_ROWS * BUDGET * STEP - finished - journalled
    paid = metric(server_url, "generation_tokens_total") - before
    # A judgement is one token, and so is each of the four checks at the start.
    max_judgements = owed // STEP + journalled // STEP
    assert journalled > 0
    assert owed <= paid <= owed + max_judgements + 4


def test_generation_on_vllm_and_judging_on_the_local_process(tmp_path, vllm_url):
    before = metric(vllm_url, "generation_tokens_total")
    flags = ["--server", vllm_url, "--set", f"scorer.model={MODEL}", "--limit", "2"]
    subprocess.run(command(tmp_path, *flags), check=True)
    check_every_row_is_there_once(tmp_path, 2)
    # The steps and one check at the start: vLLM judged nothing.
    assert metric(vllm_url, "generation_tokens_total") - before == 2 * BUDGET * STEP + 1


@pytest.mark.slow
def test_a_job_can_quantise_its_generator_and_judge_with_an_encoder_decoder(tmp_path):
    settings = ["generator.quantize=8bit", "scorer.model=google/flan-t5-small", "search.budget=4"]
    arguments = command(tmp_path, "--limit", "1", *(f"--set={each}" for each in settings))
    subprocess.run(arguments, check=True)
    log = (tmp_path / "out/model.log").read_text()
    assert "8bit" in log
    assert "quantization-bitsandbytes" not in log  # a kernel on the hub, which it tries to fetch
    [record] = read_lines(tmp_path / "out/results.jsonl")
    assert (record["status"], record["nodes"]) == ("ok", 4)


def test_quantising_the_judge_never_quantises_the_generator(tmp_path):
    flags = [f"--set=scorer.model={MODEL}", "--set=scorer.quantize=4bit"]
    done = subprocess.run(command(tmp_path, *flags), capture_output=True, text=True)
    assert done.returncode == 2
    assert "two values of quantize" in done.stderr


def test_a_model_that_cannot_be_loaded_is_a_mistake(tmp_path):
    flags = ["--set", f"generator.model={tmp_path}"]
    done = subprocess.run(command(tmp_path, *flags), capture_output=True, text=True)
    assert done.returncode == 2
    assert "cannot load the model" in done.stderr


@pytest.mark.slow
def test_the_readmes_first_example_is_steered(tmp_path):
    readme = (ROOT / "README.md").read_text().replace("\\\n", " ")
    arguments = shlex.split(re.search(r"^scripts/run (.*)", readme, re.MULTILINE)[1])
    arguments[arguments.index("--out") + 1] = tmp_path
    subprocess.run([LOOMWORK, *arguments, "--limit", "1"], check=True, cwd=ROOT)
    [record], nodes = loomwork.read_results(tmp_path), loomwork.read_tree(tmp_path, 0)["nodes"]
    unsteered = fmean(node["score"] for node in nodes if node["parent"] == 0)
    assert record["results"][0]["score"] > unsteered
