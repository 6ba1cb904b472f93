"""A real Ray on this machine's loopback."""

import asyncio
import importlib.util
import json
import os
import signal
import subprocess
import sys

import pytest

import loomwork
from loomwork import JobError
from loomwork.servers.cluster.site import local_ray
from loomwork.servers.fleet.server import reserved_port
from tests.support.helpers import MODEL, read_lines, wait_until
from tests.support.launching import (
    PROMPTS,
    descendants,
    held_midway,
    held_pids,
    launching,
    run_command,
    starts,
    wait_until_all_stopped,
    wait_until_gone,
)

# A call notes its Ray worker, and waits for as long as there is a file named `block`.
SCORER = """
import os, pathlib, time
from weights import A

def rate(prompt, response, row):
    notes = pathlib.Path(__file__).parents[1]
    while (notes / "block").exists():
        (notes / f"blocked-{os.getppid()}").touch()
        time.sleep(0.05)
    print("scored")
    return A * response.count("a")
"""


def with_function(job, folder):
    (folder / "code").mkdir()
    (folder / "code/score.py").write_text(SCORER)
    (folder / "code/weights.py").write_text("A = 2")
    function = {"kind": "python", "function": f"{folder}/code/score.py:rate", "workers": 1}
    return job | {"scorer": [*job["scorer"], function]}


def listening(pids):
    listing = subprocess.check_output(["ss", "-Hltnp"], text=True).splitlines()
    ours = [line for line in listing if any(f"pid={pid}," in line for pid in pids)]
    return {line.split()[3].rpartition(":")[0] for line in ours}


def test_killed_workers_lose_no_row_and_the_results_are_those_without_ray(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,7")
    job = with_function(launching(tmp_path, replicas=2, gpus=1), tmp_path)
    with held_midway(tmp_path, job, "--ray", "local", "--stream") as process:
        first = starts(tmp_path)
        assert {start["env"]["CUDA_VISIBLE_DEVICES"] for start in first} == {"4", "7"}
        tree = descendants(process.pid)
        assert listening([process.pid, *tree]) - {"[::ffff:127.0.0.1]"} == {"127.0.0.1"}
        assert not [command for command in tree.values() if "dashboard/dashboard.py" in command]
        (tmp_path / "code").rename(tmp_path / "hidden")  # a new worker cannot read the files

        [victim] = [start for start in first if start["pid"] == held_pids(tmp_path)[0]]
        os.kill(victim["parent"], signal.SIGKILL)
        wait_until(lambda: len(starts(tmp_path)) == 3)
        (tmp_path / "block").touch()
        (tmp_path / "hold").unlink()
        [note] = wait_until(lambda: list(tmp_path.glob("blocked-*")))
        os.kill(int(note.name.removeprefix("blocked-")), signal.SIGKILL)
        (tmp_path / "block").unlink()
        assert process.wait() == 0
    wait_until_gone(tree)
    wait_until_all_stopped(tmp_path)

    events = read_lines(tmp_path / "stdout")
    assert sum(event["event"] == "result" for event in events) == len(PROMPTS)
    assert "scored" in (tmp_path / "out/model-scorer.1-0.log").read_text()
    assert "stand-in started" in (tmp_path / "out/model-generator-1.log").read_text()
    (tmp_path / "hidden").rename(tmp_path / "code")
    assert list(loomwork.read_results(tmp_path / "out")) == loomwork.run(job, tmp_path / "in.jsonl")


@pytest.mark.parametrize(("signum", "status"), [(signal.SIGTERM, 75), (signal.SIGKILL, -9)])
def test_a_stopped_run_keeps_its_exit_status_and_leaves_no_ray(tmp_path, signum, status):
    with held_midway(tmp_path, launching(tmp_path), "--ray", "local") as process:
        tree = descendants(process.pid)
        process.send_signal(signum)
        assert process.wait() == status
    assert any("raylet" in command for command in tree.values())
    wait_until_gone(tree)


OWN_CONNECTION = """
import json, sys, ray, loomwork
ray.init(sys.argv[1])
[record] = loomwork.run(json.loads(sys.argv[2]), [{"prompt": "a"}])
assert record["status"] == "ok" and ray.get(ray.put(1)) == 1
"""


async def test_a_cluster_that_is_there_already(tmp_path):
    """One cluster serves several cases, as it takes a while to start."""

    def cases(address):
        job = launching(tmp_path, gpus=1) | {"cluster": {"wait_seconds": 1.0}}
        done = subprocess.run(run_command(tmp_path, job, "--ray", address), capture_output=True)
        assert (done.returncode, done.stdout) == (2, b"")
        assert b"no node for vLLM replica 0 of generator (1 CPU, 1 GPU)" in done.stderr
        assert b"0 of 0 GPU" in done.stderr

        job = launching(tmp_path)
        job["generator"]["timeout_seconds"] = 1.0
        with held_midway(tmp_path, job, "--ray", address) as process:
            wait_until((tmp_path / "abandoned").exists)  # a time-out reaches the server
            process.send_signal(signal.SIGINT)
            assert process.wait() == 130
        wait_until_all_stopped(tmp_path)
        (tmp_path / "hold").unlink()

        job = json.dumps(launching(tmp_path) | {"cluster": {"ray": "local"}})
        env = os.environ | {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
        subprocess.run([sys.executable, "-c", OWN_CONNECTION, address, job], check=True, env=env)

    async with local_ray(2, 0, tmp_path / "ray.log") as address:
        await asyncio.to_thread(cases, address)


@pytest.mark.slow
def test_several_local_processes_judge_on_ray(tmp_path):
    job = launching(tmp_path) | {"local": {"replicas": 2, "gpus": 0, "cache_gib": 0.1}}
    job["scorer"] = [{"model": MODEL, "questions": ["Is it happy?"]}]
    job |= {"search": {"strategy": "best_of_n", "budget": 2}, "cluster": {"server_cpus": 1}}
    subprocess.run(run_command(tmp_path, job, "--ray", "local", prompts="abcd"), check=True)
    assert [r["status"] for r in read_lines(tmp_path / "out/results.jsonl")] == ["ok"] * 4
    for log in ("model.log", "model-local-1.log"):
        assert "loaded" in (tmp_path / "out" / log).read_text()


def test_an_address_with_no_cluster_is_a_mistake(tmp_path):
    with reserved_port() as port:
        for address, message in [
            (f"127.0.0.1:{port}", "there is no Ray cluster at"),
            (f"ray://127.0.0.1:{port}", "takes local, auto or"),
            ("locl", "takes local, auto or"),
        ]:
            with pytest.raises(JobError, match=message):
                loomwork.run(launching(tmp_path) | {"cluster": {"ray": address}}, [{"prompt": "a"}])


def test_a_missing_extra_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(JobError, match="`ray` extra"):
        loomwork.run(launching(tmp_path) | {"cluster": {"ray": "local"}}, [{"prompt": "a"}])


def test_ray_is_imported_only_when_it_is_used(tmp_path):
    script = "import json, sys, loomwork; loomwork.run(json.loads(sys.argv[1]), [{'prompt': 'a'}])"
    script += "; assert 'ray' not in sys.modules"
    subprocess.run([sys.executable, "-c", script, json.dumps(launching(tmp_path))], check=True)
