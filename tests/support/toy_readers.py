"""Toy servers for scorers that read a text: a classifier, and a model of known likelihoods."""

import math
from contextlib import asynccontextmanager

from aiohttp import web

from tests.support.helpers import run
from tests.support.toy_server import ToyServer, decode, encode, error, reciting


async def score_one(toy, scorers, response="zz", row=None, chat=False):
    """The result of a row to which `toy` gives `response`."""
    toy.write = lambda prefix, sample: reciting("", response)([], sample)
    job = toy.job(
        scorer=scorers if isinstance(scorers, list) else [scorers],
        input={"chat": chat},
        search={"strategy": "best_of_n", "budget": 1},
        generator={"max_tokens": 999},
    )
    [record] = await run(job, [row or "P"])
    assert record["error"] is None
    return record["results"][0]


def softmax(logits):
    return [math.exp(logit) / sum(map(math.exp, logits)) for logit in logits]


def sigmoids(logits):
    return [1 / (1 + math.exp(-logit)) for logit in logits]


class ToyLanguage(ToyServer):
    """It writes and judges as any toy does, and also gives the likelihood of a prompt."""

    def __init__(self):
        super().__init__()
        self.logprob = lambda token: -2.0 if token == ord("z") else -0.5
        self.knows_prompt_logprobs = True

    def reply(self, body):
        if "prompt_logprobs" not in body:
            return super().reply(body)
        choices = []
        for index, prompt in enumerate(body["prompt"]):
            _, *tokens = encode(prompt) if isinstance(prompt, str) else prompt
            listed = [None, *({token: {"logprob": self.logprob(token)}} for token in tokens)]
            choices.append({"index": index, "finish_reason": "length"})
            choices[-1]["prompt_logprobs"] = listed if self.knows_prompt_logprobs else None
        return {"choices": choices}


class ToyClassifier(ToyServer):
    path = "/classify"

    def __init__(self):
        super().__init__()
        self.logits = lambda text: [text.count("z") - 0.5]
        self.activation = sigmoids
        self.labels = ["first", "second", "third"]
        self.knows_use_activation = True
        self.classified = []

    def scorer(self, **settings):
        return {"kind": "reward", "servers": [self.url]} | settings

    @asynccontextmanager
    async def running(self):
        app = web.Application()
        app.router.add_get("/v1/models", self._models)
        app.router.add_post("/tokenize", self._tokenize)
        app.router.add_post("/detokenize", self._detokenize)
        app.router.add_post(self.path, self._classify)
        runner = web.AppRunner(app, shutdown_timeout=0.1)
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        self.url = f"http://127.0.0.1:{runner.addresses[0][1]}"
        try:
            yield self
        finally:
            await runner.cleanup()

    async def _tokenize(self, request):
        body = await request.json()
        if body.get("add_generation_prompt", True):
            return await super()._tokenize(request)
        turns = (f"<|start|>{m['role']}:{m['content']}<|end|>" for m in body["messages"])
        tokens = encode("".join(turns))
        return web.json_response({"tokens": tokens, "count": len(tokens), "max_model_len": 0})

    async def _classify(self, request):
        body = await request.json()
        use_activation = body.get("use_activation", True) if self.knows_use_activation else True
        if not isinstance(use_activation, bool):
            return error(400, "use_activation must be a boolean")
        listed = [body["input"]] if isinstance(body["input"], str) else body["input"]
        prompts = [encode(each) if isinstance(each, str) else each for each in listed]
        if not all(0 < len(prompt) <= self.context_tokens for prompt in prompts):
            return error(400, "empty or too long")
        self.classified += prompts
        data = []
        for index, prompt in enumerate(prompts):
            logits = self.logits(decode(prompt))
            label = self.labels[logits.index(max(logits))]
            values = self.activation(logits) if use_activation else logits
            data.append({"index": index, "label": label, "probs": values})
            data[-1]["num_classes"] = len(values)
        count = sum(map(len, prompts))
        usage = {"prompt_tokens": count, "completion_tokens": 0, "total_tokens": count}
        return web.json_response({"model": "toy", "data": data[::-1], "usage": usage})


class ToyTokenClassifier(ToyClassifier):
    """Like vLLM, it ignores `at_token_id`. Its log-odds are the z's so far, less the b's."""

    path = "/pooling"

    def __init__(self):
        super().__init__()
        self.logits = lambda text: [text.count("b"), text.count("z")]
        self.activation = softmax
        self.step_tag = None
        self.spoil = lambda rows: rows

    def scorer(self, **settings):
        return super().scorer(kind="process_reward", separator="\n", bos="") | settings

    async def _classify(self, request):
        body = await request.json()
        use_activation = body.get("use_activation", True) if self.knows_use_activation else True
        listed = [encode(body["input"])] if isinstance(body["input"], str) else body["input"]
        self.classified += listed
        data = []
        for index, prompt in enumerate(listed):
            places = [i for i, token in enumerate(prompt) if self.step_tag in (None, token)]
            rows = [self.logits(decode(prompt[: i + 1])) for i in places]
            rows = list(map(self.activation, rows)) if use_activation else rows
            data.append({"index": index, "data": self.spoil(rows)})
        usage = {"prompt_tokens": 0, "completion_tokens": 0, "total_tokens": 0}
        return web.json_response({"model": "toy", "data": data[::-1], "usage": usage})
