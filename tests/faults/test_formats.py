"""Folders that were written in each format, which every later release must open whole.

Never write one again: for a new format, add a folder. Each was stopped in mid-search on the toy
server, and has its job, its input and its results file beside the database.
"""

import asyncio
import json
import shutil

import pytest

import loomwork
from loomwork.orchestrator.store.database import FORMAT_VERSION
from loomwork.servers.viewer.folder import read_row
from tests.support.helpers import ROOT, read_lines

FIXTURES = ROOT / "tests/faults/folders"


@pytest.fixture(params=range(1, FORMAT_VERSION + 1))
def folder(request, tmp_path):
    return shutil.copytree(FIXTURES / f"format-{request.param}", tmp_path / "run")


def test_it_is_read_and_exported(folder, tmp_path):
    lines = sorted(read_lines(folder / "results.jsonl"), key=lambda record: record["row"])
    assert list(loomwork.read_results(folder)) == lines
    assert [each["status"] for each in lines] == ["ok", "failed", "rejected"]
    rows = loomwork.read_status(folder)["rows"]
    assert (rows["done"], rows["started"], rows["total"]) == (3, 1, 4)
    tree = loomwork.read_tree(folder, 0)
    assert tree == read_row(folder, 0)["tree"]
    assert len(tree["nodes"]) == 1 + lines[0]["nodes"]
    for format in ("rows", "sft", "dpo", "kto", "prm", "trees"):
        assert loomwork.export(folder, format, tmp_path / f"{format}.jsonl", row=[0]).examples
    assert read_lines(tmp_path / "sft.jsonl")[0]["completion"] == lines[0]["results"][0]["text"]


async def test_it_resumes_with_its_journal(toy, folder):
    before = {record["row"]: record for record in loomwork.read_results(folder)}
    settings = json.loads((folder / "job.json").read_text())
    job = loomwork.load_job(settings, [("generator.servers", [toy.url])])
    toy.write = lambda prefix, sample: iter(b"q" * 99)  # which the folder has none of
    records = await asyncio.to_thread(loomwork.run, job, folder / "input.jsonl", folder)
    assert records[:3] == [before[row] for row in range(3)]
    first_steps = [n["text"] for n in loomwork.read_tree(folder, 3)["nodes"] if n["parent"] == 0]
    assert first_steps
    assert "q" not in "".join(first_steps)
    assert "starts again" not in (folder / "run.log").read_text()
