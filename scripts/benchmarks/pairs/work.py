"""The models and prompts, and a run of them through the Python API."""

import json
import random
import sys
from collections.abc import Iterable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from common import server_process
from workload import all_ok

import loomwork

SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MIDDLE = "HuggingFaceTB/SmolLM2-360M-Instruct"
LARGE = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
UNTUNED = "HuggingFaceTB/SmolLM2-135M"
_FORMS = [
    "Explain to a child how {} work.",
    "Write a short story about {}.",
    "List three facts about {}.",
    "Write a Python function that sorts a list of {} by age.",
    "A town has 14 {} and gets 6 more each year. How many has it after 5 years?",
    "Write an email to a colleague about {}.",
    "What are the drawbacks of {}?",
    "Write a poem about {}.",
]
_TOPICS = ["bicycles", "lighthouses", "banks", "beehives"]
_TRAINING_TOPICS = ["bridges", "clocks", "libraries", "windmills", "trains", "bakeries"]
PROMPTS = [form.format(topic) for topic in _TOPICS for form in _FORMS]
TRAINING_PROMPTS = [form.format(topic) for topic in _TRAINING_TOPICS for form in _FORMS]


def pair(small: str = SMALL, large: str = LARGE, **settings: Any) -> dict[str, Any]:
    if settings.get("method") == "proxy":
        settings["untuned"] = UNTUNED
    return {"model": small, "collaborate": {"large": large, **settings}}


def hosting(generators: Iterable[dict[str, Any]]) -> AbstractContextManager[str]:
    host = Path(__file__).with_name("host.py")
    return server_process(sys.executable, str(host), json.dumps(list(generators)))


def fresh_system() -> str:
    """No cache has seen what follows it."""
    return f"You are a helpful assistant, number {random.randrange(10**5, 10**6)}."


def write(
    generator: dict[str, Any],
    url: str,
    prompts: list[str],
    num_tokens: int,
    temperature: float = 0,
    out: Path | None = None,
) -> int:
    """One response of just that length to each prompt. Returns the number of tokens."""
    lengths = dict.fromkeys(["min_tokens", "max_tokens", "step_tokens"], num_tokens)
    job = {
        "input": {"system": fresh_system()},
        "generator": generator | lengths | {"servers": [url], "temperature": temperature},
        "search": {"strategy": "best_of_n", "budget": 1},
    }
    records = loomwork.run(job, [{"prompt": prompt} for prompt in prompts], out)
    return sum(record["usage"]["generated_tokens"] for record in all_ok(records))
