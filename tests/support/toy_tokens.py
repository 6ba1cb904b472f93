"""A toy server whose next tokens have exact probabilities, and brute force over them."""

import math
import random
from collections import Counter

from aiohttp import web

from tests.support.toy_server import EOS, NO, YES, ToyServer, decode, encode

PROMPT = "list:"
ALPHABET = (0, *b"ab ,", YES, NO, EOS)


def random_model(seed, alphabet=ALPHABET, sharpness=3):
    """From the tokens of a response to the probability of each next one."""

    def model(tokens):
        rng = random.Random(f"{seed}{tokens}")
        weights = [rng.expovariate(1) ** sharpness for _ in alphabet]
        return {
            token: weight / sum(weights) for token, weight in zip(alphabet, weights, strict=True)
        }

    return model


def table_model(table):
    """`table` is keyed by a response's bytes. Any other response ends."""
    return lambda tokens: table.get(bytes(tokens), {EOS: 1.0})


def brute_force(model, max_tokens, stops, tokens=(), logprob=0.0):
    """Every whole path as (log-probability, stripped text, finish), the likeliest first."""
    paths = []
    for token, chance in model(tokens).items():
        path, own = (*tokens, token), logprob + math.log(chance)
        text = decode(tokens if token == EOS else path).rstrip("\ufffd")
        if found := [
            (text.find(stop) + len(stop), text.find(stop)) for stop in stops if stop in text
        ]:
            paths.append((own, text[: min(found)[1]].strip(), "stop"))
        elif token == EOS or len(path) == max_tokens:
            paths.append((own, text.strip(), "eos" if token == EOS else "length"))
        else:
            paths += brute_force(model, max_tokens, stops, path, own)
    return sorted(paths, reverse=True)


class TokenServer(ToyServer):
    """It counts the times that a top-k request shares it with `logprob_token_ids`."""

    def __init__(self):
        super().__init__()
        self.model = random_model(0)
        self.max_logprobs = 20
        self.honours_allowed = True
        self.num_mixed = self.num_detokenized = 0
        self._in_flight = []

    def job(self, generator=None, scorer=(), **search):
        return super().job(
            generator={"max_tokens": 4, "stop": [","]} | (generator or {}),
            scorer=scorer if isinstance(scorer, dict) else [],
            search={"strategy": "enumerate", "budget": 10**4, "min_probability": 0.0} | search,
        )

    def expanded(self):
        """How often each response has been asked about."""
        prompts = [p for body in self.requests if body.get("logprobs") for p in body["prompt"]]
        return Counter(tuple(p) for p in prompts if not isinstance(p, str))

    async def _detokenize(self, request):
        self.num_detokenized += 1
        return await super()._detokenize(request)

    async def _complete(self, request):
        body = await request.json()
        if body["logprobs"] > self.max_logprobs:
            return web.json_response({"error": {"message": "too many logprobs"}}, status=400)
        self._in_flight.append(request)
        try:
            bodies = [await each.json() for each in self._in_flight]
            is_mixed = any("logprob_token_ids" in each for each in bodies)
            self.num_mixed += is_mixed and any(each["logprobs"] for each in bodies)
            return await super()._complete(request)
        finally:
            self._in_flight = [each for each in self._in_flight if each is not request]

    def _generate(self, prompt, sample, body):
        if "allowed_token_ids" in body and self.honours_allowed:
            [token] = body["allowed_token_ids"]
            logprobs = {"tokens": [decode([token])], "token_logprobs": [-1], "top_logprobs": []}
            reason = "stop" if token == EOS else "length"
            return {"text": "", "token_ids": [token], "logprobs": logprobs, "finish_reason": reason}
        choice = super()._generate(prompt, sample, body)
        chances = self.model(tuple(prompt[len(encode(PROMPT)) :]))
        top = sorted(chances, key=chances.get, reverse=True)[: body["logprobs"]]
        choice["logprobs"]["top_logprobs"] = [{f"token_id:{t}": math.log(chances[t]) for t in top}]
        return choice
