"""The generator and a task's scorer, as glue for the peers."""

import math
from functools import cache
from statistics import fmean
from typing import Any

import aiohttp
from transformers import AutoTokenizer

from per_token.plain_words import long_words
from per_token.recorder import answer_ids
from per_token.tasks import GENERATOR, JUDGES, SAMPLING, Task

_tokenizer = cache(AutoTokenizer.from_pretrained)
_answer_ids = cache(answer_ids)


class Story:
    """One prompt's responses. Each goes on from its own token ids, as Loomwork's do."""

    def __init__(self, session: aiohttp.ClientSession, url: str, task: Task, prompt: str) -> None:
        self.task = task
        self.prompt = prompt
        self._session = session
        self._url = url
        self._prompt_ids = _tokenizer(GENERATOR).encode(prompt)
        self._token_ids: dict[str, list[int]] = {"": []}

    async def extend(self, responses: list[str], num_tokens: int) -> list[str]:
        if not responses:
            return []
        starts = [self._token_ids[response] for response in responses]
        fields = {"max_tokens": num_tokens, "min_tokens": num_tokens, **SAMPLING}
        prefixes = [self._prompt_ids + start for start in starts]
        reply = await self._post("/v1/completions", model=GENERATOR, prompt=prefixes, **fields)
        longer = []
        for start, choice in zip(starts, reply["choices"], strict=True):
            token_ids = start + choice["token_ids"]
            longer.append(_tokenizer(GENERATOR).decode(token_ids).rstrip("\ufffd"))
            self._token_ids[longer[-1]] = token_ids
        return longer

    async def score(self, responses: list[str]) -> list[float]:
        scorer = self.task.scorer
        if scorer.get("kind") == "python" or not responses:
            return [long_words(self.prompt, response, {}) for response in responses]
        questions = scorer.get("questions", [None])
        texts = [
            scorer["template"].format(prompt=self.prompt, response=response, question=question)
            for response in responses
            for question in questions
        ]
        if scorer.get("kind") == "reward":
            fields = {"model": scorer["model"], "input": texts, "use_activation": False}
            reply = await self._post("/classify", **fields)
            return [each["probs"][1] - each["probs"][0] for each in reply["data"]]
        reply = await self._post("/v1/completions", model=scorer["model"], prompt=texts)
        odds = [_log_odds(each["logprobs"]["top_logprobs"][0]) for each in reply["choices"]]
        return [fmean(odds[i : i + len(questions)]) for i in range(0, len(odds), len(questions))]

    async def _post(self, path: str, **body: Any) -> Any:
        async with self._session.post(self._url + path, json=body) as response:
            response.raise_for_status()
            return await response.json()


def _log_odds(logprobs: dict[str, float]) -> float:
    yes, no = (
        sum(math.exp(logprobs[f"token_id:{i}"]) for i in ids)
        for ids in _answer_ids(JUDGES[0]).values()
    )
    return math.log(yes / no)
