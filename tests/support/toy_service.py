"""A stand-in for OpenAI-style services that have no tokenizer. A token is a character."""

import itertools
import json
import math
from contextlib import asynccontextmanager

from aiohttp import web

from tests.support.toy_server import error

STANDARD = {"model", "prompt", "messages", "max_tokens", "temperature", "top_p", "stream"}
OPTIONAL = {"n", "stop", "logprobs", "top_logprobs"}
EXTENSIONS = {"top_k", "min_tokens", "repetition_penalty"}
STORY = "one two END three"


class ToyService:
    """It continues "Go:" with STORY, and judges whatever has a "|" in it."""

    def __init__(self, routes=("chat", "text"), fields=OPTIONAL, strict=True, base="/v1"):
        self.routes, self.fields, self.strict, self.base = routes, STANDARD | fields, strict, base
        self.listing = {"data": [{"id": "toy"}]}
        self.top = [("Yes", 0.5), (" yes", 0.1), ("No", 0.2), ("not", 0.15)]
        self.answers = itertools.cycle(["Yes.", "**yes**", "No, sadly", "Yesterday"])
        self.finish = lambda text, finish: finish
        self.gate = lambda request: None  # what it returns is sent in place of any reply
        self.usage = {"prompt_tokens": 2}
        self.has_sglangs_tokenizer = False
        self.max_choices = 128
        self.drawn = 0.5  # the probability of a judge's own token
        self.requests = []

    def job(self, strategy="best_of_n", scorer=None, input=None, **generator):
        judge = {"questions": ["Good?"], "template": "{response}|{question}"}
        return {
            "input": input or {},
            "generator": {"servers": [self.url], "step_tokens": 3, "max_tokens": 30} | generator,
            "scorer": [] if scorer is None else [judge | scorer],
            "search": {"strategy": strategy, "budget": 12 if strategy == "weave" else 3},
        }

    @asynccontextmanager
    async def running(self, tls=None):
        runner = web.ServerRunner(web.Server(self._handle), shutdown_timeout=0.1)
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", 0, ssl_context=tls).start()
        self.port = runner.addresses[0][1]
        self.url = f"http{'s' if tls else ''}://127.0.0.1:{self.port}{self.base}"
        try:
            yield self
        finally:
            await runner.cleanup()

    async def _handle(self, request):
        content = await request.read()
        if (response := self.gate(request)) is not None:
            return response
        if request.path == f"{self.base}/models" and self.listing is not None:
            return web.json_response(self.listing)
        if self.has_sglangs_tokenizer and request.path.endswith("tokenize"):
            tokens = {"tokens": [1], "count": 1, "max_model_len": 90}
            return web.json_response(tokens if request.path == "/tokenize" else {"text": "Hello"})
        paths = {f"{self.base}/chat/completions": "chat", f"{self.base}/completions": "text"}
        if paths.get(request.path) not in self.routes:
            return error(404, "no such route")
        body = json.loads(content)
        if body["model"] != "toy":
            return error(404, "no such model")
        if self.strict and (unknown := body.keys() - self.fields):
            hint = ". Use max_completion_tokens" if "max_tokens" in unknown else ""
            return error(400, f"unknown field {min(unknown)}{hint}")
        self.requests.append(body)
        body = {name: value for name, value in body.items() if name in self.fields}
        if any(isinstance(body.get(name), str) for name in EXTENSIONS):
            return error(422, "not a number")
        if "prompt" in body and body.get("logprobs", 0) > 5:
            return error(400, "logprobs is at most 5")
        if body.get("n", 1) > self.max_choices:
            return error(400, "more choices than slots")
        choices = [self._choice(body) for _ in range(body.get("n", 1))]
        if body.get("stream"):
            chunks = [{"choices": [{"delta": {"content": letter}}]} for letter in STORY]
            events = [*map(json.dumps, chunks), "[DONE]"]
            return web.Response(text="".join(f"data: {event}\n\n" for event in events))
        return web.json_response({"choices": choices, "usage": self.usage})

    def _choice(self, body):
        prompt = body.get("prompt") or body["messages"][-1]["content"]
        whole = next(self.answers) if "|" in prompt else STORY[len(prompt.partition("Go:")[2]) :]
        text = whole[: body.get("max_tokens") or body["max_completion_tokens"]]
        finish = "stop" if text == whole else "length"
        for stop in body.get("stop", []):
            if stop in text:
                text, finish = text[: text.index(stop)], "stop"
        top = [(token, math.log(chance)) for token, chance in self.top]
        is_read = body.get("top_logprobs", body.get("logprobs", 0)) > 1
        own = math.log(self.drawn) if is_read else -1
        if "prompt" in body:
            choice = {"text": text}
            logprobs = {"token_logprobs": [own] * len(text), "top_logprobs": [dict(top)]}
        else:
            choice = {"message": {"content": text}}
            listed = [{"token": token, "logprob": value} for token, value in top]
            logprobs = {
                "content": [{"token": c, "logprob": own, "top_logprobs": listed} for c in text]
            }
        choice["finish_reason"] = self.finish(prompt, finish)
        return choice | {"logprobs": logprobs if body.get("logprobs") else None}
