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
        ("1 250", "So 1250 in all.", "So 251 in all."),
        ("12,5 €", "It is 12.5", "It is 125"),
        ("\uff11\uff12", "It is 12", "It is 1"),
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
        ("2", "The answer is 2.", r"The answer is 2\sqrt{3}."),
        ("2", r"We get 6 \div 3 = 2 cakes", "So we get 2^{10}."),
        (r"\sqrt{12}", r"The answer is 2\sqrt{3} cm.", "The answer is 12."),
        (r"1.6 \times 10^{-19}", "The answer is 1.6e-19", r"\boxed{4.8 \times 10^{-19}}"),
        ("6.02e23", r"\boxed{6.02\times10^{23}}", r"\boxed{6.02\times10^{22}}"),
        ("0", r"\boxed{\sin(\pi)}", "0.0000001"),
        (r"\frac{1}{3}", "0.333333", "0.33"),
        ("x", r"\boxed{x}", r"\boxed{-x}"),
        ("[a,b]", "Answer: $[a, b]$", r"\boxed{(a,b)}"),
        ("C#", "The answer is `C#`.", "The answer is C++."),
        ("B", "The correct answer is B) Paris.", r"\boxed{A} or \boxed{B}"),
        ("(B)", "**B. Paris**", "B. is wrong.\nC. is right."),
        (r"\textbf{(C)}\ 12", r"\boxed{12}", r"\boxed{D}"),
        (r"\textbf{(C)}\ 12", r"\boxed{C}", r"\boxed{13}"),
        ("2020-01-02", "The answer is 2020-01-02.", "2017"),
        ("H2O", "The answer is H2O", r"\boxed{HO2}"),
        ("July 4, 1776", "Answer: July 4, 1776.", "Answer: 1776"),
        (r"\$18.90", "The answer is $18.90.", "The answer is $18."),
        ("-3", "It is \N{MINUS SIGN}3", "It is 3"),
        (r"\boxed{\frac{\sqrt{2}}{2}}", r"\boxed{\frac{1}{\sqrt{2}}}", "2"),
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
