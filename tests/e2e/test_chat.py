"""`loomwork chat` on real models, through a pipe and on a terminal."""

import os
import pty
import re
import select
import signal
import subprocess

import pytest

from tests.support.helpers import LOOMWORK, MODEL, metric, wait_until

GREEDY = "--set=generator.temperature=0"
FRANCE, ITALY = "What is the capital of France?\n", "And of Italy?\n"


def chat(lines, *flags):
    command = [LOOMWORK, "chat", GREEDY, *flags]
    return subprocess.run(command, input=lines, capture_output=True, text=True)


def test_it_remembers_the_conversation_until_it_is_reset(server_url):
    def num_prompt_tokens(lines):
        before = metric(server_url, "prefix_cache_queries_total")
        done = chat(lines, "--server", server_url, "--set=generator.max_tokens=12")
        assert done.returncode == 0
        return done.stdout, metric(server_url, "prefix_cache_queries_total") - before

    replies, remembering = num_prompt_tokens(FRANCE + ITALY)
    assert re.search("Paris.*Rome", replies, re.DOTALL)
    assert num_prompt_tokens(FRANCE + "/reset\n" + ITALY)[1] < remembering


@pytest.mark.slow
def test_raw_continues_a_line_on_a_model_that_it_loads():
    done = chat("1, 2, 3, 4,\r\n", "--model", MODEL, "--raw", "--set=generator.max_tokens=6")
    assert (done.returncode, done.stdout) == (0, " 5, 6,\n")
    assert "cut off" in done.stderr


def test_a_line_that_is_too_long_fails_alone(local_url):
    done = chat("word " * 9000 + "\n" + FRANCE, "--server", local_url)
    assert done.returncode == 1
    assert "the context holds 8192" in done.stderr
    assert "Paris" in done.stdout


def test_on_a_terminal_ctrl_c_stops_a_reply_and_ctrl_d_leaves(local_url):
    ours, theirs = pty.openpty()
    endless = [f"--set=generator.{name}_tokens=3000" for name in ("min", "max")]
    command = [LOOMWORK, "chat", GREEDY, "--server", local_url, *endless]
    shown = bytearray()

    def wait_for(text):
        def is_shown():
            if select.select([ours], [], [], 0)[0]:
                shown.extend(os.read(ours, 4096))
            return text in shown

        shown.clear()
        wait_until(is_shown)

    with subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs) as process:
        try:
            wait_for(b"> ")
            os.write(ours, FRANCE.encode())
            wait_for(b"Paris")
            process.send_signal(signal.SIGINT)
            wait_for(b"> ")
            wait_until(lambda: not metric(local_url, "num_requests_running"))
            os.write(ours, b"\x04")
            assert process.wait(60) == 0
        finally:
            process.kill()
            os.close(ours)
            os.close(theirs)
