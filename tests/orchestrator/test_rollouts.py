import random

import pytest

import loomwork
from loomwork.clients.errors import JobError
from tests.support.helpers import read_lines, run
from tests.support.toy_search import drawing, search
from tests.support.toy_server import EOS, decode, encode


def slipping(seed):
    """Twelve lines, of which any may be a slip. Rollouts that are asked for together differ."""
    rng = random.Random(seed)

    def write(prefix, sample):
        num_lines = decode(prefix).count("\n")
        lines = ("slip\n" if rng.random() < 0.06 else "fine\n" for _ in range(num_lines, 12))
        return iter([*encode("".join(lines)), EOS])

    return write


def is_right(prompt, response, row):
    return float("slip" not in response)


def job_for(toy, **search):
    scorer = {"function": is_right, "required": True, "min": 1.0}
    generator = {"step_delimiter": "\n", "step_tokens": 9, "max_tokens": 99}
    return toy.job(scorer=[scorer], generator=generator) | {
        "search": {"strategy": "rollouts", "subtrees": 12, "n_expand": 16} | search
    }


async def test_the_labels_turn_false_at_the_first_wrong_step(toy, tmp_path):
    toy.write = slipping(0)
    [record] = await run(job_for(toy), ["P"], tmp_path)
    assert record["results"][0]["text"] == "fine\n" * 12
    report = loomwork.export(tmp_path, "prm", tmp_path / "prm.jsonl")
    examples = read_lines(tmp_path / "prm.jsonl")
    assert sum(not all(each["labels"]) for each in examples) >= 2
    assert report.left_out["probe"]
    for each in examples:
        steps = each["completions"]
        assert len(steps) == 12
        assert each["labels"] == ["slip\n" not in steps[: i + 1] for i in range(12)]


async def test_nothing_is_probed_where_no_response_passes(toy):
    toy.write = lambda prefix, sample: iter([EOS] if len(prefix) > 12 else encode("slip\n"))
    [record] = await run(job_for(toy), ["P"])
    assert (record["status"], record["nodes"]) == ("rejected", 12 * 4)


async def test_probes_that_are_all_cut_off_decide_nothing():
    def write(parent, i):
        is_first = all(
            node is node.parent.children[0] for node in parent.lineage() if node.depth > 1
        )
        return "ab"[i] if not parent.depth else "c" if i or not is_first else ".c"[parent.depth < 2]

    def value(text):
        return float(text == "ac.")

    context, [chosen] = await search(value, strategy="rollouts", write=write, least=1.0, subtrees=2)
    assert [node.text for node in context.nodes if node.details] == [chosen.text] == ["ac."]
    assert context.num_spent > 6


async def test_reordering_replies_changes_nothing():
    outcomes = set()
    for _ in range(5):
        sizes = {"least": 0.0, "depth": 30, "subtrees": 8, "jitter": 9}
        context, _ = await search(strategy="rollouts", write=drawing("abcd."), **sizes)
        assert any(node.details for node in context.nodes)
        outcomes.add(tuple((node.id, node.text, str(node.details)) for node in context.nodes))
    assert len(outcomes) == 1


def test_it_needs_a_gate():
    with pytest.raises(JobError, match="rollouts needs a gate"):
        loomwork.load_job({"scorer": [{"questions": ["Q"]}], "search": {"strategy": "rollouts"}})
