"""A server in front of the models, which counts each run's tokens and lets runs share replies.

A run is whatever comes under one path, as in /RUN/v1/completions. Its k-th sample of a prefix is
the k-th that was ever drawn from it. So a run sees independent samples, as it would from the model
itself, while two runs that ask alike have the same luck and are computed once.
"""

import argparse
import asyncio
import itertools
import json
import re
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

import aiohttp
from aiohttp import web
from transformers import AutoTokenizer

from per_token.tasks import GENERATOR, JUDGES, PROMPTS, REWARD_MODEL, SAMPLING

PIECE_TOKENS = 4  # samples are kept in pieces, so that runs with other step sizes share them too
_OPENINGS = {prompt.lower(): prompt for prompt in itertools.chain(*PROMPTS.values())}
_OPENING = re.compile("|".join(_OPENINGS), re.IGNORECASE)


def answer_ids(model: str) -> dict[str, list[int]]:
    vocabulary = AutoTokenizer.from_pretrained(model).get_vocab()
    return {
        word: sorted(i for token, i in vocabulary.items() if token.lstrip("▁").lower() == word)
        for word in ("yes", "no")
    }


class Replies:
    """Each is asked for once, and kept in a file."""

    def __init__(self, path: Path) -> None:
        self._file = path.open("a+", buffering=1)
        self._file.seek(0)
        self._known = dict(map(json.loads, self._file))
        self._coming: dict[str, asyncio.Future] = {}

    def __contains__(self, key: str) -> bool:
        return key in self._known or key in self._coming

    def put(self, key: str, reply: Any) -> None:
        self._known[key] = reply
        print(json.dumps([key, reply]), file=self._file)

    async def get(self, key: str, ask: Callable[[], Awaitable[Any]]) -> Any:
        async def fetch() -> None:
            try:
                self.put(key, await ask())
            finally:
                del self._coming[key]

        if key not in self:
            self._coming[key] = asyncio.ensure_future(fetch())
        if key in self._coming:
            await self._coming[key]
        return self._known[key]


class Run:
    """`computed` is what a server with a prefix cache works on, and `billed` all it is sent."""

    def __init__(self) -> None:
        self.num_draws: Counter[tuple[int, ...]] = Counter()
        self.spent: dict[str, Counter[str]] = defaultdict(Counter)

    def charge(self, text: str, computed: int, billed: int) -> None:
        if opening := _OPENING.search(text):  # start-up checks belong to no prompt
            self.spent[_OPENINGS[opening[0].lower()]].update(computed=computed, billed=billed)


class Recorder:
    def __init__(self, urls: dict[str, str], replies: Replies) -> None:
        self._urls = urls
        self._replies = replies
        self._runs: dict[str, Run] = defaultdict(Run)
        self._tokenizer = AutoTokenizer.from_pretrained(GENERATOR)
        self._reward_tokenizer = AutoTokenizer.from_pretrained(REWARD_MODEL)
        self._answer_ids = list(itertools.chain(*answer_ids(JUDGES[0]).values()))
        connector = aiohttp.TCPConnector(limit=0, limit_per_host=384, keepalive_timeout=4)
        self._session = aiohttp.ClientSession(connector=connector, timeout=aiohttp.ClientTimeout())
        self._express = aiohttp.ClientSession()  # for what must not wait behind the models' work

    async def handle(self, request: web.Request) -> web.Response:
        name, path = request.match_info["run"], "/" + request.match_info["path"]
        if path == "/spent":
            return web.json_response(self._runs.pop(name).spent)
        if path == "/v1/models":
            return web.json_response({"data": await self._cards()})
        if request.method == "GET":
            return web.Response(status=200 if path == "/health" else 404)
        body, run = await request.json(), self._runs[name]
        if path == "/classify" and body.get("input"):
            return web.json_response(await self._classify(run, body))
        if path == "/v1/completions" and body["model"] in JUDGES:
            choices = await asyncio.gather(
                *(self._judge(run, body["model"], text) for text in body["prompt"])
            )
        elif path == "/v1/completions" and body.get("min_tokens"):
            choices = await self._generate(run, body)
        else:
            async with self._express.post(self._urls[body["model"]] + path, json=body) as response:
                return web.json_response(await response.json(), status=response.status)
        return web.json_response({"choices": [c | {"index": i} for i, c in enumerate(choices)]})

    async def _cards(self) -> list[dict]:
        cards = []
        for url in set(self._urls.values()):
            async with self._express.get(f"{url}/v1/models") as response:
                cards += [
                    card | {"max_in_flight": 4096} for card in (await response.json())["data"]
                ]
        return cards

    async def _generate(self, run: Run, body: dict) -> list[dict]:
        size, n = body.get("max_tokens", 16), body.get("n", 1)  # left out at defaults
        assert (body["min_tokens"], size % PIECE_TOKENS) == (size, 0)
        assert SAMPLING.items() <= body.items()
        prefixes = list(map(tuple, body["prompt"]))
        for prefix, count in Counter(prefixes).items():
            text, generated = self._tokenizer.decode(prefix), count * n * size
            is_new = bool(_OPENING.fullmatch(text)) and not run.num_draws[prefix]
            run.charge(text, generated + is_new * len(prefix), generated + len(prefix))
        samples = (self._sample(run, prefix, size) for prefix in prefixes for _ in range(n))
        return await asyncio.gather(*samples)

    async def _sample(self, run: Run, prefix: tuple[int, ...], size: int) -> dict:
        picks: list[list] = []
        while len(picks) < size:
            here = (*prefix, *(token for token, _ in picks))
            run.num_draws[here] += 1
            key, left = f"{here}{run.num_draws[here]}", size - len(picks)
            picks += await self._replies.get(key, lambda: self._draw(here, left))  # noqa: B023
        ids, logprobs = map(list, zip(*picks, strict=True))
        tokens = self._tokenizer.batch_decode([[token] for token in ids])
        return {
            "text": self._tokenizer.decode(ids).rstrip("\ufffd"),
            "token_ids": ids,
            "logprobs": {"tokens": tokens, "token_logprobs": logprobs},
            "finish_reason": "length",
        }

    async def _draw(self, prefix: tuple[int, ...], size: int) -> list:
        """The first piece of a new sample. The others join the draws of their own prefixes."""
        fields = {"max_tokens": size, "min_tokens": size, "logprobs": 0, "return_token_ids": True}
        reply = await self._post("/v1/completions", GENERATOR, prompt=prefix, **fields, **SAMPLING)
        [choice] = reply["choices"]
        picks = list(zip(choice["token_ids"], choice["logprobs"]["token_logprobs"], strict=True))
        for start in range(PIECE_TOKENS, size, PIECE_TOKENS):
            keys = (f"{(*prefix, *choice['token_ids'][:start])}{k}" for k in itertools.count(1))
            free = next(key for key in keys if key not in self._replies)
            self._replies.put(free, picks[start : start + PIECE_TOKENS])
        return picks[:PIECE_TOKENS]

    async def _judge(self, run: Run, model: str, prompt: str | list[int]) -> dict:
        async def ask() -> list:
            fields = {"max_tokens": 1, "logprobs": 0, "return_tokens_as_token_ids": True}
            fields |= {"prompt": prompt, "logprob_token_ids": self._answer_ids}
            reply = await self._post("/v1/completions", model, **fields)
            return [reply["choices"][0]["logprobs"]["top_logprobs"], reply["usage"]["total_tokens"]]

        top, num_tokens = await self._replies.get(f"{model} {prompt}", ask)
        run.charge(str(prompt), num_tokens, num_tokens)
        return {
            "logprobs": {"top_logprobs": top},
            "prompt_token_ids": [0] * (num_tokens - 1),
            "finish_reason": "length",
        }

    async def _classify(self, run: Run, body: dict) -> dict:
        async def classify(index: int, text: str | list[int]) -> tuple[dict, int]:
            ids = self._reward_tokenizer.encode(text) if isinstance(text, str) else text
            fields, key = body | {"input": ids}, f"classify {body.get('use_activation')} {ids}"
            reply = await self._replies.get(key, lambda: self._post("/classify", **fields))
            num_tokens = reply["usage"]["total_tokens"]
            run.charge(
                self._reward_tokenizer.decode(ids).replace(" ,", ","), num_tokens, num_tokens
            )
            return reply["data"][0] | {"index": index}, num_tokens

        replies = await asyncio.gather(*itertools.starmap(classify, enumerate(body["input"])))
        data, counts = zip(*replies, strict=True)
        usage = {"prompt_tokens": sum(counts), "completion_tokens": 0, "total_tokens": sum(counts)}
        return {"model": body["model"], "data": data, "usage": usage}

    async def _post(self, path: str, model: str, **body: Any) -> Any:
        body["model"] = model
        async with self._session.post(self._urls[model] + path, json=body) as response:
            response.raise_for_status()
            return await response.json()


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("urls", type=json.loads, help="a JSON object: each model's server")
    options = parser.parse_args()
    app = web.Application(client_max_size=2**26)
    recorder = Recorder(options.urls, Replies(options.file))
    app.router.add_route("*", "/{run}/{path:.*}", recorder.handle)
    runner = web.AppRunner(app, access_log=None)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0, backlog=4096).start()
    print(f"http://127.0.0.1:{runner.addresses[0][1]}", flush=True)
    await asyncio.Event().wait()


if __name__ == "__main__":
    asyncio.run(main())
