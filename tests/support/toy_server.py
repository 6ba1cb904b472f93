"""A stand-in for vLLM, for faults, scale and exact distributions. A token is a byte."""

import asyncio
import math
import random
import re
from contextlib import asynccontextmanager

from aiohttp import web

EOS, START, YES, NO = 256, 257, 258, 259
WORDS = {EOS: b"<|end|>", START: b"<|start|>", YES: b"yes", NO: b"no"}
_PIECES = re.compile(b"|".join(map(re.escape, WORDS.values())) + b"|.", re.DOTALL)
_IDS = {word: token for token, word in WORDS.items()}


def encode(text):
    return [_IDS.get(piece, piece[0]) for piece in _PIECES.findall(text.encode())]


def decode(tokens):
    return b"".join(WORDS.get(t) or bytes([t]) for t in tokens).decode(errors="replace")


def letters(prefix, sample):
    """Endless letters, fixed by the prefix and the sample's number."""
    rng = random.Random(f"{prefix}{sample}")
    while True:
        yield ord(rng.choice("abcd"))


def reciting(prompt, text):
    """A model that continues `prompt` with `text` and then ends."""
    script = [*prompt.encode(), *text.encode(), EOS]
    return lambda prefix, sample: iter(script[len(prefix) :] or [EOS])


def saying(*texts):
    """A model whose samples are these texts by turns, after a chat or a prompt of one letter."""

    def write(prefix, sample):
        start = len(prefix) - prefix[::-1].index(START) if START in prefix else 1
        said = list(prefix[start:])
        fitting = [ids for ids in map(encode, texts) if ids[: len(said)] == said] or [said]
        return iter([*fitting[sample % len(fitting)][len(said) :], EOS])

    return write


def plain_template(body):
    turns = (f"<|start|>{m['role']}:{m['content']}<|end|>" for m in body["messages"])
    return "".join(turns) + "<|start|>"


class ToyServer:
    def __init__(self):
        self.url = None
        self.context_tokens = 2000
        self.has_chat_template = True
        self.template = plain_template
        self.write = letters
        self.log_odds = lambda text: text.count("z") + text.count("a") / 4 - text.count("b") / 4
        self.coverage = 0.9
        self.quantize = None
        self.card = {}  # more fields of the model's, or other values
        self.max_delay = 0.0
        self.tokens_generated = lambda: 0
        # Called with each completion request. What it returns is sent in place of the reply.
        self.fault = None
        self.num_tokens = 0
        self.requests = []
        self.headers = []

    def job(self, **sections):
        job = {
            "input": {"chat": False},
            "generator": {"servers": [self.url], "step_tokens": 4, "max_tokens": 12},
            "scorer": {"questions": ["Good?"], "template": "{prompt}|{response}|{question}"},
            "search": {"budget": 12, "round_budget": 4, "n_expand": 2},
        }
        for name, settings in sections.items():
            job[name] = job.get(name, {}) | settings if isinstance(settings, dict) else settings
        if isinstance(job["scorer"], dict):
            job["scorer"] = [{"chat": False} | job["scorer"]]
        return job

    def prompts(self, judged):
        bodies = [body for body in self.requests if ("logprob_token_ids" in body) == judged]
        return [prompt for body in bodies for prompt in body["prompt"]]

    @asynccontextmanager
    async def running(self):
        app = web.Application()
        app.router.add_get("/v1/models", self._models)
        app.router.add_get("/metrics", self._metrics)
        app.router.add_post("/tokenize", self._tokenize)
        app.router.add_post("/detokenize", self._detokenize)
        app.router.add_post("/v1/completions", self._complete)
        runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.1)
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        self.url = f"http://127.0.0.1:{runner.addresses[0][1]}"
        try:
            yield self
        finally:
            await runner.cleanup()

    async def _models(self, request):
        card = {"id": "toy", "max_model_len": self.context_tokens, "quantize": self.quantize}
        return web.json_response({"data": [card | self.card]})

    async def _metrics(self, request):
        return web.Response(text=f"vllm:generation_tokens_total {self.tokens_generated()}\n")

    async def _tokenize(self, request):
        body = await request.json()
        text = body.get("prompt")
        if text == "breaks the tokenizer":
            return error(500, "the tokenizer crashed")
        if text is None:
            if not self.has_chat_template:
                return error(400, "you must provide a chat template")
            text = self.template(body)
        tokens = encode(text)
        return web.json_response({"tokens": tokens, "count": len(tokens), "max_model_len": 0})

    async def _detokenize(self, request):
        return web.json_response({"prompt": decode((await request.json())["tokens"])})

    async def _complete(self, request):
        body = await request.json()
        self.requests.append(body)
        self.headers.append(request.headers)
        await asyncio.sleep(random.random() * self.max_delay)
        if self.fault and (response := await self.fault(request, body)) is not None:
            return response
        if any(len(_ids(prompt)) >= self.context_tokens for prompt in body["prompt"]):
            return error(400, "too long")
        return web.json_response(self.reply(body))

    def reply(self, body):
        answer = self._judge if "logprob_token_ids" in body else self._generate
        choices = [
            answer(_ids(prompt), sample, body) | {"prompt_token_ids": _ids(prompt)}
            for prompt in body["prompt"]
            for sample in range(body.get("n", 1))
        ]
        usage = {
            "prompt_tokens": sum(len(_ids(prompt)) for prompt in body["prompt"]),
            "completion_tokens": sum(len(choice["logprobs"]["tokens"]) for choice in choices),
        }
        self.num_tokens += sum(usage.values())
        return {
            "model": "toy",
            "choices": [choice | {"index": i} for i, choice in enumerate(choices)],
            "usage": usage | {"total_tokens": sum(usage.values())},
        }

    def _judge(self, prompt, sample, body):
        odds = self.log_odds(decode(prompt))
        top = {
            f"token_id:{token}": math.log(self.coverage / (1 + math.exp(-sign * odds)))
            for token, sign in ((YES, 1), (NO, -1))
        }
        logprobs = {"tokens": ["yes"], "token_logprobs": [-1], "top_logprobs": [top]}
        return {"text": "yes", "finish_reason": "length", "logprobs": logprobs}

    def _generate(self, prompt, sample, body):
        tokens, text, reason, stop = [], "", "length", None
        # As vLLM does, it repeats a prompt that ends inside a character.
        echoed = prompt if decode(prompt).endswith("\ufffd") else []
        for token in self.write(prompt, sample):
            tokens.append(token)
            if token == EOS:
                reason = "stop"
                break
            old, text = text, decode(echoed + tokens).rstrip("\ufffd")
            if len(tokens) > body.get("min_tokens", 0):
                stops = body.get("stop", [])
                stop = next((s for s in stops if s in text[max(0, len(old) - len(s) + 1) :]), None)
            if stop:
                text, reason = text[: text.rindex(stop)], "stop"
            if stop or len(tokens) == body.get("max_tokens", 16):
                break
        names = [decode([token]) for token in tokens]
        logprobs = {"tokens": names, "token_logprobs": [-1] * len(tokens), "top_logprobs": []}
        ending = {"finish_reason": reason, "stop_reason": stop}
        return {"text": text, "token_ids": tokens, "logprobs": logprobs} | ending


def error(status, message):
    return web.json_response({"error": {"message": message, "code": status}}, status=status)


def _ids(prompt):
    return encode(prompt) if isinstance(prompt, str) else prompt
