import pytest

import loomwork
from loomwork.orchestrator.scorers.answer_match import answer
from tests.support.helpers import run
from tests.support.toy_server import saying


@pytest.mark.parametrize(
    ("gold", "right", "wrong"),
    [
        ("18", "She makes 9 * 2 = 18 dollars.", "18 eggs make 36 dollars."),
        ("Half of 36 is <<36/2=18>>18.\n#### 18", "The answer is 18.", "The answer is 36."),
        ("1,000", "So 1000 in all.", "So 1 in all."),
        ("4", "It is 4.0", "It is -4"),
        (r"\frac{1}{2}", r"\boxed{0.5}", r"\boxed{\frac{1}{3}}"),
        (r"So $2x = 6$ and $x = \boxed{3}$.", "x is 3", "x is 6"),
        ("$x^2+1$", "$1 + x^2$", "$x^2 - 1$"),
        ("a-b", r"\boxed{-b + a}", r"\boxed{a + b}"),
        ("7", r"\boxed{7}", r"\boxed{7} or \boxed{8}"),
        ("1e-05", "0.00001", "1"),
        ("Paris", r"\boxed{\text{paris}}", r"\boxed{Pairs}"),
        ("New York", "The answer is: **New York**.", "The answer is not New York."),
        ("B", "A is wrong.\nAnswer: (B)", "B is wrong.\nAnswer: A"),
        (r"\text{east}", "East.", "seat"),
    ],
)
def test_an_answer_is_compared_by_its_meaning(gold, right, wrong):
    assert [answer("", each, {"gold": gold}) for each in (right, wrong, "")] == [True, False, False]


async def test_it_gates_by_default_and_reads_only_a_finished_answer(toy, tmp_path):
    texts = ["<think>7?</think>It is 8", "7 and so on and on and on and on", "<think>8?</think>7"]
    toy.write = saying(*texts)
    job = toy.job(scorer=[{"kind": "answer"}], generator={"max_tokens": 28})
    job["search"] = {"strategy": "best_of_n", "budget": 3, "results": 3}
    rows = [{"prompt": "P", "answer": gold} for gold in (7, "9", " ", None)]
    right, wrong, blank, missing = await run(job, rows, tmp_path)
    assert [(each["answer"], each["score"]) for each in right["results"]] == [("7", 1)]
    assert (wrong["status"], wrong["results"][0]["rejected_by"]) == ("rejected", "answer")
    assert blank["error"] == "the gold answer, {answer}, is empty"
    assert "holds null" in missing["error"]
    rows[2:] = [{"prompt": "P", "answer": 8}] * 2
    assert [each["status"] for each in await run(job, rows, tmp_path)][2:] == ["ok", "ok"]
    assert loomwork.read_status(tmp_path)["rows"]["rejected"] == 1
