import os
import signal
import subprocess

import pytest

import loomwork
from loomwork import JobError, RunStopped
from loomwork.servers.fleet.gpus import deal_gpus
from loomwork.servers.fleet.site import Slot
from tests.support.helpers import MODEL, read_lines, wait_until
from tests.support.launching import (
    PROMPTS,
    descendants,
    held_midway,
    held_pids,
    launch_settings,
    launching,
    run_command,
    starts,
    wait_until_all_stopped,
    wait_until_gone,
)

ROWS = [{"prompt": "one"}, {"prompt": "two"}]


def value_of(flag, start):
    return start["argv"][start["argv"].index(flag) + 1]


def test_replicas_get_their_flags_and_their_own_gpus(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "9,1,2,3,4,5,6,7,8,0")
    job = launching(tmp_path, "--seed=1", replicas=2, gpus=4, pipeline_parallel=2, env={"A": "b"})
    job["generator"] |= {"dtype": "float16", "trust_remote_code": True}
    job["scorer"][0] |= {"model": "toy", "launch": launch_settings(tmp_path, gpus=1)}
    records = loomwork.run(job, ROWS, tmp_path / "out")
    assert [record["status"] for record in records] == ["ok", "ok"]

    by_gpus = {start["env"]["CUDA_VISIBLE_DEVICES"]: start for start in starts(tmp_path)}
    assert by_gpus.keys() == {"9,1,2,3", "4,5,6,7", "8"}
    writer, judge = by_gpus["4,5,6,7"], by_gpus["8"]
    assert writer["argv"][:2] == ["serve", "toy"]
    flags = ["--tensor-parallel-size", "--pipeline-parallel-size", "--dtype", "--host"]
    assert [value_of(flag, writer) for flag in flags] == ["2", "2", "float16", "127.0.0.1"]
    assert {"--trust-remote-code", "--seed=1"} <= set(writer["argv"]) - set(judge["argv"])
    assert (writer["env"]["A"], writer["env"]["VLLM_NO_USAGE_STATS"]) == ("b", "1")
    for log in ("generator-0", "generator-1", "scorer.0-0"):
        assert "stand-in started" in (tmp_path / f"out/model-{log}.log").read_text()
    wait_until_all_stopped(tmp_path)


@pytest.mark.parametrize(
    ("visible", "wanted", "dealt"),
    [
        ("3,4,5", [None, 1], [["3", "4"], ["5"]]),
        ("0,1,2,3,4", [1, None, None], [["0"], ["1", "2"], ["3", "4"]]),
        ("", [0, None], [[], []]),
        ("0", [1, 0], [["0"], []]),
        ("0,1", [None], []),
    ],
)
async def test_local_processes_share_the_gpus_that_replicas_leave(
    tmp_path, monkeypatch, visible, wanted, dealt
):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    slots = [Slot(str(i), tmp_path, gpus) for i, gpus in enumerate(wanted)]
    assert list((await deal_gpus(slots)).values()) == dealt


async def test_scorer_workers_see_only_the_gpus_that_they_ask_for(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,4")
    workers = [Slot(f"worker {gpus}", tmp_path, gpus, is_server=False) for gpus in (0, 1)]
    dealt = await deal_gpus([Slot("replica", tmp_path, 1), *workers])
    assert dealt == {"replica": ["3"], "worker 0": [], "worker 1": ["4"]}


@pytest.mark.parametrize("visible", ["0", "0,0", "0,-1,1"])
def test_too_few_gpus_is_said_before_anything_starts(tmp_path, monkeypatch, visible):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    job = launching(tmp_path, gpus=1)
    job["scorer"][0]["model"] = MODEL
    with pytest.raises(JobError, match=r"shows 1 and the job needs 2 .*1 for the local model"):
        loomwork.run(job, ROWS)
    assert not starts(tmp_path)


def test_secrets_neither_break_a_launch_nor_reach_the_folder(tmp_path, monkeypatch):
    for name in ("LOOMWORK_API_KEY", "VLLM_API_KEY"):
        monkeypatch.setenv(name, "hunter2")
    flags = ["--api-key", "hunter2", "hunter2b", "--seed=1", "--api_key=hunter2"]
    job = launching(tmp_path, *flags, env={"HF_TOKEN": "hunter2"})
    assert loomwork.run(job, ROWS, tmp_path / "out")[0]["status"] == "ok"
    [start] = starts(tmp_path)
    assert "--seed=1" in start["argv"]
    assert "LOOMWORK_API_KEY" not in start["env"]
    loomwork.run(job | {"input": {"shard": "5/6"}}, ROWS, tmp_path / "out-empty")
    assert not [file for file in tmp_path.glob("out*/*") if b"hunter2" in file.read_bytes()]


def test_a_replica_that_cannot_start_shows_its_root_cause_and_stops_the_others(tmp_path):
    job = launching(tmp_path, "--fail")
    job["scorer"][0] |= {"model": "toy", "launch": launch_settings(tmp_path, "--never-ready")}
    with pytest.raises(JobError, match=r"(?s)of generator ended with status 1.*do not fit.*above"):
        loomwork.run(job, ROWS)
    wait_until_all_stopped(tmp_path)


def test_a_replica_that_is_never_ready_is_given_up_on(tmp_path):
    with pytest.raises(RunStopped, match=r"not ready within launch\.start_seconds"):
        loomwork.run(launching(tmp_path, "--never-ready", start_seconds=5.0), ROWS)
    assert (tmp_path / "asked").exists()


def test_a_missing_command_is_a_mistake(tmp_path):
    with pytest.raises(JobError, match=r"no command .*launch\.command"):
        loomwork.run(launching(tmp_path, command=str(tmp_path / "vllm")), ROWS)


def test_a_crash_loop_stops_the_run(tmp_path):
    with pytest.raises(RunStopped, match=r"status 1 \(2 failures in a row\); its log is"):
        loomwork.run(launching(tmp_path, "--crash", max_restarts=1), ROWS)
    assert len(starts(tmp_path)) == 2
    wait_until_all_stopped(tmp_path)


def test_one_replica_that_keeps_failing_leaves_the_run_to_the_other(tmp_path):
    with held_midway(tmp_path, launching(tmp_path, replicas=2, max_restarts=0)) as process:
        os.kill(held_pids(tmp_path)[0], signal.SIGKILL)
        wait_until(lambda: "in_seconds=300" in (tmp_path / "out/run.log").read_text())
        (tmp_path / "hold").unlink()
        assert process.wait() == 0
    assert len(read_lines(tmp_path / "out/results.jsonl")) == len(PROMPTS)


def test_a_replica_whose_engine_is_wedged_is_restarted(tmp_path):
    with held_midway(tmp_path, launching(tmp_path, stall_seconds=3.0)) as process:
        (tmp_path / f"wedged-{held_pids(tmp_path)[0]}").touch()
        wait_until(lambda: len(starts(tmp_path)) == 2)
        (tmp_path / "hold").unlink()
        assert process.wait() == 0
    assert "did nothing for launch.stall_seconds" in (tmp_path / "out/run.log").read_text()


def test_a_killed_replica_comes_back_at_its_url_and_no_row_is_lost(tmp_path):
    with held_midway(tmp_path, launching(tmp_path)) as process:
        os.kill(held_pids(tmp_path)[0], signal.SIGKILL)
        wait_until_gone([starts(tmp_path)[0]["engine"]])  # it would keep hold of the GPU
        (tmp_path / "hold").unlink()
        assert process.wait() == 0
    first, second = starts(tmp_path)
    assert value_of("--port", first) == value_of("--port", second)
    assert len(read_lines(tmp_path / "out/results.jsonl")) == len(PROMPTS)


@pytest.mark.parametrize(("signum", "status"), [(signal.SIGTERM, 75), (signal.SIGKILL, -9)])
def test_replicas_end_with_the_run_which_resumes_with_another_launch(tmp_path, signum, status):
    with held_midway(tmp_path, launching(tmp_path)) as process:
        tree = descendants(process.pid)
        process.send_signal(signum)
        assert process.wait() == status
    (tmp_path / "hold").unlink()
    subprocess.run(run_command(tmp_path, launching(tmp_path, replicas=2)), check=True)
    assert len(read_lines(tmp_path / "out/results.jsonl")) == len(PROMPTS)
    assert starts(tmp_path)[0]["engine"] in tree
    wait_until_gone(tree)


def test_real_vllm_is_launched_used_and_stopped(tmp_path):
    if not (command := os.environ.get("LOOMWORK_TEST_VLLM_COMMAND")):
        pytest.skip("no real vLLM: set LOOMWORK_TEST_VLLM_COMMAND (see docs/development.md)")
    launch = {
        "command": command,
        "gpus": 1 if os.environ.get("CUDA_VISIBLE_DEVICES") else 0,
        "flags": "--enforce-eager --block-size 32 --max-model-len 1024 --api-key hunter2",
        "env": {"VLLM_CPU_KVCACHE_SPACE": "1", "VLLM_CPU_OMP_THREADS_BIND": "nobind"},
    }
    job = {
        "generator": {"model": MODEL, "dtype": "bfloat16", "max_tokens": 8, "launch": launch},
        "scorer": [{"questions": ["Is it happy?"]}],
        "search": {"strategy": "best_of_n", "budget": 2},
    }
    arguments = run_command(tmp_path, job, prompts=["Tell a story."] * 2)
    with subprocess.Popen(arguments) as process:
        try:
            log = tmp_path / "out/run.log"
            wait_until(
                lambda: process.poll() is not None or (log.exists() and "chat" in log.read_text()),
                600,
            )
            tree = descendants(process.pid)
            process.wait(600)
        finally:
            process.kill()
    assert process.returncode == 0
    assert [r["nodes"] for r in read_lines(tmp_path / "out/results.jsonl")] == [2, 2]
    assert any("EngineCore" in command for command in tree.values())
    wait_until_gone(tree)
