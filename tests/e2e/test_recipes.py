"""Each recipe from its files, with one small model in every role, to what `datasets` loads."""

import json
import tomllib

import pytest

import loomwork
from tests.support.helpers import ROOT

RECIPES = ROOT / "examples/recipes"
# That model seldom gets a sum right or ends a text soon, so its attempts are kept.
KEEP = ["cut-off", "rejected"]


@pytest.fixture
def cook(local_url, tmp_path):
    def cook(name, rows, format, *settings):
        from datasets import load_dataset

        job, out, file = RECIPES / f"{name}.toml", tmp_path / name, tmp_path / f"{name}.jsonl"
        scorers = tomllib.loads(job.read_text()).get("scorer", [])
        roles = ["generator", *(f"scorer.{i}" for i, s in enumerate(scorers) if "model" in s)]
        overrides = [(f"{role}.model", None) for role in roles]
        overrides += [("generator.servers", [local_url]), *settings]
        first = RECIPES.joinpath(rows).read_text().splitlines()[0]
        loomwork.run(loomwork.load_job(job, overrides), [json.loads(first)], out)
        loomwork.export(out, format, file, keep=KEEP)
        return load_dataset("json", data_files=str(file), cache_dir=tmp_path / "cache")["train"]

    return cook


def test_reasoning(cook):
    sizes = ("generator.max_tokens", 12), ("search.subtrees", 2)
    example = cook("reasoning", "maths.jsonl", "prm", *sizes)[0]
    assert "7 trays" in example["prompt"]
    assert len(example["completions"]) == len(example["labels"])


def test_preferences(cook):
    sizes = ("generator.max_tokens", 6), ("search.budget", 2), ("scorer.min_coverage", 0)
    example = cook("preferences", "chats.jsonl", "kto", *sizes)[0]
    assert [each["role"] for each in example["prompt"]] == ["system", "user", "assistant", "user"]


def test_topics_become_stories(cook, tmp_path):
    plain = ("input.chat", False)
    topic = cook("topics", "themes.jsonl", "rows", plain)[0]["response"]
    sizes = [("generator.max_tokens", 6), ("generator.min_tokens", 0), ("generator.step_tokens", 6)]
    stories = cook("stories", tmp_path / "topics.jsonl", "rows", plain, *sizes)
    assert list(stories["input_response"]) == [topic] * 2
    assert stories[0]["response"].startswith(f"There was once a {topic}")


def test_extraction(cook):
    example = cook("extraction", "notices.jsonl", "rows")[0]
    assert list(json.loads(example["response"])) == ["event", "day", "place", "price_in_euros"]


@pytest.mark.parametrize("path", sorted(RECIPES.glob("*.toml")), ids=lambda path: path.stem)
def test_every_recipe_is_a_job_that_the_docs_run(path):
    assert loomwork.load_job(path).generator.model
    assert f"--job {path.name}" in (ROOT / "docs/recipes.md").read_text()
