"""However a response is cut into steps, it is the same response."""

import pytest

from loomwork import read_tree
from tests.support.helpers import run
from tests.support.toy_server import reciting

TEXT = "one é 😀日本 END two END three"


async def respond(toy, step_tokens, prompt="Go:", **generator):
    toy.write = reciting(prompt, TEXT)
    generator = {"step_tokens": step_tokens, "max_tokens": 99} | generator
    [record] = await run(
        toy.job(generator=generator, search={"n_expand": 1, "budget": 99}), [prompt]
    )
    [result] = record["results"]
    return result["text"], result["finish"], -result["logprob"]


def num_bytes(through):
    return len(through.encode())


@pytest.mark.parametrize("step_tokens", [1, 2, 3, 5, 7, 99])
@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, (TEXT, "eos", num_bytes(TEXT) + 1)),
        ({"max_tokens": 9}, ("one é ", "length", 9)),
        ({"stop": ["END"]}, ("one é 😀日本 ", "stop", num_bytes("one é 😀日本 END"))),
        ({"stop": ["Go", "😀日"]}, ("one é ", "stop", num_bytes("one é 😀日"))),
        ({"stop": [*"wxyz", "e é"]}, ("on", "stop", num_bytes("one é"))),
        (
            {"stop": ["END"], "min_tokens": num_bytes("one é 😀日本 END")},
            ("one é 😀日本 END two ", "stop", num_bytes("one é 😀日本 END two END")),
        ),
    ],
    ids=["eos", "length", "stop", "stop in prompt", "fifth stop", "min_tokens"],
)
async def test_text_finish_and_logprob(toy, step_tokens, settings, expected):
    assert await respond(toy, step_tokens, **settings) == expected


@pytest.mark.parametrize(
    ("step_tokens", "delimiter"), [(2, " "), (7, "😀"), (99, "😀"), (7, "EN"), (99, " END t")]
)
@pytest.mark.parametrize("settings", [{}, {"stop": ["END three"]}, {"min_tokens": 20}])
async def test_a_step_delimiter_changes_no_response(toy, step_tokens, delimiter, settings):
    delimited = await respond(toy, step_tokens, step_delimiter=delimiter, **settings)
    assert delimited == await respond(toy, 99, **settings)


@pytest.mark.parametrize("min_tokens", [0, 30])  # which keeps the server from stopping
async def test_a_step_ends_after_its_delimiter_or_its_tokens(toy, tmp_path, min_tokens):
    toy.write = reciting("Go:", "one\n\ntwo and three\n\nfour")
    generator = {"step_tokens": 9, "max_tokens": 99, "min_tokens": min_tokens}
    job = toy.job(generator=generator | {"step_delimiter": "\n\n"}, search={"n_expand": 1})
    await run(job, ["Go:"], tmp_path)
    steps = [node["text"] for node in read_tree(tmp_path, 0)["nodes"][1:]]
    assert steps == ["one\n\n", "two and t", "hree\n\n", "four"]


async def test_a_prompt_may_end_in_a_replacement_character(toy):
    assert (await respond(toy, 4, prompt="Go:\ufffd"))[0] == TEXT


async def test_a_full_context_ends_a_response(toy):
    toy.context_tokens = 200
    assert await respond(toy, 2, prompt="x" * 197) == ("one", "length", 3)


async def test_a_search_can_start_from_a_partial_response(toy):
    toy.write = reciting("Go:", TEXT)
    job = toy.job(input={"response_start": "{start}"}, generator={"max_tokens": 99})
    [record] = await run(job, [{"prompt": "Go:", "start": "one é"}])
    assert record["results"][0]["text"] == TEXT
    assert record["results"][0]["logprob"] == -(num_bytes(TEXT) + 1 - num_bytes("one é"))


@pytest.mark.parametrize(("complete", "expected"), [(True, (12, "length")), (False, (4, "budget"))])
async def test_complete_carries_a_result_to_its_end_outside_the_budget(toy, complete, expected):
    [record] = await run(toy.job(search={"budget": 2, "complete": complete}), ["Go"])
    [result] = record["results"]
    assert (len(result["text"]), result["finish"]) == expected
    assert result["score"] == pytest.approx(toy.log_odds(result["text"]))
    assert record["nodes"] == 2
