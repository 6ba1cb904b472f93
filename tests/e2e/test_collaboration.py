"""A pair through the command and the Python API, on real models and on tiny ones."""

import json
import subprocess
from contextlib import aclosing

import pytest
import torch
from openai import BadRequestError, OpenAI
from transformers import AutoModelForCausalLM, AutoTokenizer

import loomwork
from loomwork.orchestrator.settings.search import BUILT_IN
from tests.support.helpers import LOOMWORK, MODEL, ROOT, read_lines, run, serving
from tests.support.pairs import Trio

LARGE = "HuggingFaceTB/SmolLM2-360M-Instruct"
PLAIN = {"strategy": "best_of_n", "budget": 1}


def command(*arguments):
    return subprocess.run([LOOMWORK, *arguments], capture_output=True, text=True, check=True).stdout


@pytest.fixture(scope="module")
def pair_url():
    job = ROOT / "examples/collaborate/speculative.toml"
    with serving("--job", job, "--dtype", "float32", "--cache-gib", "0.2") as url:
        yield url


def job_for(url, collaborate=None, search=PLAIN, **generator):
    generator |= {"model": MODEL, "servers": [url]}
    collaborate = {"large": LARGE} | (collaborate or {})
    return {"generator": generator | {"collaborate": collaborate}, "search": search}


async def test_greedy_speculation_writes_what_transformers_large_model_does(pair_url):
    prompts = ["Name the capital of France.", "Why is the sky blue?"]
    job = job_for(pair_url, temperature=0, max_tokens=14, step_tokens=5)
    records = await run(job, prompts)
    model = AutoModelForCausalLM.from_pretrained(LARGE, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(LARGE)
    for prompt, record in zip(prompts, records, strict=True):
        inputs = tokenizer.apply_chat_template(
            [{"role": "user", "content": prompt}], add_generation_prompt=True, return_tensors="pt"
        )
        output = model.generate(**inputs, max_new_tokens=14)[0, inputs["input_ids"].shape[1] :]
        [result] = record["results"]
        assert result["text"] == tokenizer.decode(output, skip_special_tokens=True)
        counts = result["collaboration"]
        assert counts["tokens"] == counts["routed"] == len(output) > counts["mismatched"]
    assert [record["results"][0]["finish"] for record in records] == ["eos", "length"]
    assert counts["mismatched"] > 0


@pytest.mark.parametrize("strategy", [name for name in BUILT_IN if name != "score"])
@pytest.mark.slow
async def test_every_strategy_that_writes_can_use_a_pair(pair_url, strategy):
    job = job_for(pair_url, search={"strategy": strategy}, step_tokens=2, max_tokens=4)
    if strategy == "enumerate":
        job["search"]["results"] = 2
    else:
        job["search"] |= {"n_expand": 2, "budget": 4}
        job["scorer"] = [{"questions": ["Is it a fruit?"]}]
    if strategy == "rollouts":
        job["scorer"][0] |= {"required": True, "min": -99.0}
    if strategy == "propose":
        job["prompter"] = job["generator"]
        job["search"] = {"strategy": strategy, "candidates": 2}
    [record] = await run(job, ["Name a fruit."])
    assert record["results"][0]["text"]
    if strategy != "enumerate":
        assert record["collaboration"]["tokens"] >= 4
        assert record["results"][0]["score"] is not None


@pytest.mark.parametrize("ending", [{"stop": [" of"]}, {"step_delimiter": " of", "max_tokens": 6}])
async def test_counts_and_traces_are_of_the_tokens_that_were_kept(pair_url, tmp_path, ending):
    search = {"strategy": "beam", "n_expand": 1, "budget": 3}
    job = job_for(pair_url, {"trace": True}, search, temperature=0, **ending)
    job["scorer"] = [{"kind": "perplexity"}]
    [record] = await run(job, ["Name the capital of France."], tmp_path)
    [result], [trace] = record["results"], loomwork.read_traces(tmp_path)
    spelt = "".join(token["token"] for token in trace["tokens"])
    assert spelt == result["text"] + "".join(ending.get("stop", []))
    assert result["collaboration"]["tokens"] == len(trace["tokens"])
    assert len(trace["tokens"][0]["small"]["logprobs"]) == 100


async def test_a_server_with_other_settings_is_refused(pair_url):
    with pytest.raises(loomwork.JobError, match=r"same ones, by `loomwork serve --job`"):
        await run(job_for(pair_url, {"method": "contrastive"}), ["Hello"])


async def test_a_run_resumes_with_its_traces_and_only_with_the_same_pair(pair_url, tmp_path):
    job = job_for(pair_url, {"trace": True}, {"budget": 4}, step_tokens=2, max_tokens=6)
    job["scorer"], rows = [{"kind": "perplexity"}], [{"prompt": "Tell a story."}]
    async with aclosing(loomwork.stream(job, rows, tmp_path)) as events:
        first = await anext(events)
    for change, message in [({"router": "never"}, "router was"), (None, "removed")]:
        collaborate = change and job["generator"]["collaborate"] | change
        changed = job | {"generator": job["generator"] | {"collaborate": collaborate}}
        with pytest.raises(loomwork.JobError, match=message):
            await run(changed, rows, tmp_path)
    job["generator"]["collaborate"]["draft_tokens"] = 2
    [record] = await run(job, rows, tmp_path)
    assert loomwork.read_tree(tmp_path, 0)["nodes"][first["node"]]["routing"] == first["routing"]
    assert len(first["pieces"]) == len(first["routing"])
    assert "".join(first["pieces"]).startswith(first["text"])
    [trace] = loomwork.read_traces(tmp_path)
    assert len(trace["tokens"]) == record["results"][0]["collaboration"]["tokens"]


def test_any_openai_client_can_chat_with_the_pair_and_its_members(pair_url):
    client = OpenAI(base_url=f"{pair_url}/v1", api_key="none")
    pair, small, large = (card.id for card in client.models.list())
    fields = {"messages": [{"role": "user", "content": "Hi"}], "temperature": 0, "max_tokens": 6}
    chunks = client.chat.completions.create(model=pair, stream=True, **fields)
    alone = client.chat.completions.create(model=large, **fields).choices[0].message.content
    assert (small, large) == (MODEL, LARGE)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == alone
    with pytest.raises(BadRequestError, match="only with max_tokens = 1"):
        client.post("/completions", cast_to=object, body={"prompt": "Hi", "prompt_logprobs": 0})


@pytest.mark.slow
def test_traces_train_a_router_that_a_local_run_then_uses(tmp_path):
    trio, first, svm = Trio(tmp_path), tmp_path / "first", tmp_path / "svm.json"
    rows = [{"prompt": a + b} for a in "abcdefgh" for b in "stuvwxyz"]
    sampling = {"temperature": 0, "max_tokens": 16, "min_tokens": 16}
    generator = trio.generator(method="oracle", trace=True, trace_top_k=10) | sampling
    records = loomwork.run({"generator": generator, "search": PLAIN}, rows, first)

    command("export", first, "--format", "traces", "--to", tmp_path / "traces.jsonl")
    traces = read_lines(tmp_path / "traces.jsonl")
    assert [trace["text"] for trace in traces] == [r["results"][0]["text"] for r in records]
    mismatched = sum(token["mismatched"] for trace in traces for token in trace["tokens"])
    assert f"1,024 tokens, 1,024 routed (100%), {mismatched} mismatched" in command("status", first)

    report = json.loads(command("train-router", first, "--to", svm, "--json"))
    assert (report["training_rows"], report["rows"], report["tokens"]) == (51, 13, 13 * 16)
    assert report["balanced_accuracy"] > 0.5  # by little: the models have random weights

    generator = trio.generator(method="oracle", router="svm", svm=str(svm)) | sampling
    job, second = {"generator": generator, "search": PLAIN}, tmp_path / "second"
    loomwork.run(job, rows, second)
    counts = loomwork.read_status(second)["collaboration"]
    assert counts["routed"] / counts["tokens"] == pytest.approx(report["routed"], abs=0.15)
    svm.write_text(json.dumps(json.loads(svm.read_text()) | {"intercept": 9}))
    with pytest.raises(loomwork.JobError, match="has changed since this run began"):
        loomwork.run(job, [*rows, {"prompt": "one more"}], second)
