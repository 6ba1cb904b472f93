"""The standard workload's job and prompts, and a run of them through the Python API."""

import random
from typing import Any

from common import HERE

import loomwork

JOB_FILE = HERE / "standard.toml"
# The cache-pressure workload, as changes to the standard one. Its prompts have 720 words.
PRESSURE = {
    "search.budget": 16,
    "search.round_budget": 4,
    "search.n_expand": 4,
    "scorer.questions": ["Does the passage make the reader feel like smiling?"],
}
VOCABULARY = (
    "the old keeper walked along a quiet harbour while rain fell over boats and gulls called from "
    "broken roofs near her small house where letters waited unopened on a wooden table beside cold "
    "tea"
)


def draw_words(count: int, num_words: int) -> list[list[str]]:
    """The words of each prompt. Their numbers are spread over a cache block."""
    reach = min(16, num_words // 2)
    lengths = (num_words + random.randint(-reach, reach) for _ in range(count))
    return [random.choices(VOCABULARY.split(), k=length) for length in lengths]


def fresh_prompts(word_lists: list[list[str]]) -> list[str]:
    """New texts of the same lengths, since vLLM's work depends on where in a block they end."""
    openings = (" ".join(random.sample(words, len(words))) for words in word_lists)
    return [f"{text.capitalize()}. Once upon a time, there was a woman who" for text in openings]


def standard_job(overrides: dict[str, Any] | None = None) -> loomwork.Job:
    return loomwork.load_job(JOB_FILE, list((overrides or {}).items()))


def all_ok(records: list[dict]) -> list[dict]:
    if failed := [record["error"] for record in records if record["status"] != "ok"]:
        raise SystemExit(f"a row failed: {failed[0]}")
    return records


def count_nodes(records: list[dict]) -> int:
    return sum(record["nodes"] for record in all_ok(records))


def run_loomwork(url: str, prompts: list[str], overrides: dict[str, Any] | None = None) -> int:
    job = standard_job({"generator.servers": [url], **(overrides or {})})
    return count_nodes(loomwork.run(job, [{"prompt": prompt} for prompt in prompts]))
