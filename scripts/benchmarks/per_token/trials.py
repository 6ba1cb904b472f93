"""Runs one system at one size over a set of prompts, and keeps the outcome in a file."""

import asyncio
import json
import uuid
from pathlib import Path
from typing import Any, NamedTuple

import aiohttp

import loomwork
from per_token.models import Story
from per_token.peers import PEERS
from per_token.tasks import GENERATOR, PROMPTS, RESPONSE_TOKENS, SAMPLING, TASKS


class Trial(NamedTuple):
    prompts: str
    task: str
    system: str
    options: dict[str, Any]  # a peer's arguments, or Loomwork's `step` and search settings

    @property
    def key(self) -> str:
        return json.dumps(self, sort_keys=True)


def read_outcomes(path: Path) -> dict[str, list[dict]]:
    """For each trial and prompt: the response, its score, and the tokens spent."""
    return dict(map(json.loads, path.read_text().splitlines())) if path.exists() else {}


async def run_trials(trials: list[Trial], recorder: str, path: Path, at_once: int = 4) -> None:
    """Several go together, to fill the models' batches. Those in the file are not run again."""
    done, room = read_outcomes(path), asyncio.Semaphore(at_once)

    async def run(trial: Trial) -> None:
        async with room:
            outcomes = await _run(trial, session, recorder)
        with path.open("a") as file:
            file.write(json.dumps([trial.key, outcomes]) + "\n")

    connector = aiohttp.TCPConnector(limit=0)
    async with aiohttp.ClientSession(
        connector=connector, timeout=aiohttp.ClientTimeout()
    ) as session:
        pending = {trial.key: trial for trial in trials if trial.key not in done}
        await asyncio.gather(*map(run, pending.values()))


async def _run(trial: Trial, session: aiohttp.ClientSession, recorder: str) -> list[dict]:
    task, prompts, url = TASKS[trial.task], PROMPTS[trial.prompts], f"{recorder}/{uuid.uuid4()}"
    if peer := PEERS.get(trial.system):
        searches = (peer(Story(session, url, task, prompt), **trial.options) for prompt in prompts)
        responses = await asyncio.gather(*searches)
    else:
        responses = [""] * len(prompts)
        async for event in loomwork.stream(_job(trial, url), [{"prompt": p} for p in prompts]):
            if event["event"] == "result":
                assert event["status"] == "ok", event["error"]
                responses[event["row"]] = event["results"][0]["text"]
    async with session.get(f"{url}/spent") as reply:
        spent = await reply.json()
    stories = [Story(session, f"{recorder}/free", task, prompt) for prompt in prompts]
    scores = await asyncio.gather(*map(Story.score, stories, ([text] for text in responses)))
    return [
        {"text": text, "score": score, **spent[prompt]}
        for prompt, text, [score] in zip(prompts, responses, scores, strict=True)
    ]


def _job(trial: Trial, url: str) -> dict[str, Any]:
    search, scorer = dict(trial.options), TASKS[trial.task].scorer
    access = {"servers": [url], "timeout_seconds": 3600}
    lengths = {"max_tokens": RESPONSE_TOKENS, "min_tokens": RESPONSE_TOKENS}
    lengths["step_tokens"] = search.pop("step", RESPONSE_TOKENS)
    is_plain = search == {"strategy": "best_of_n", "budget": 1}
    return {
        "input": {"chat": False},
        "generator": {"model": GENERATOR, **access, **lengths, **SAMPLING},
        "scorer": [] if is_plain else [scorer | access if "model" in scorer else scorer],
        "search": search,
    }
