"""A model whose tokens are words, with replies as long and as nested as vLLM's."""

import itertools
import math
import random
import re

NAME = "words"
_TOKEN = re.compile(r" ?[A-Z]?[a-z]+| ?[A-Z]+|.", re.DOTALL)
_WRITTEN = [f" {a}{b}" for a in ("sto", "ke", "la", "mi", "thor") for b in ("n", "ry", "th", "l")]


class WordModel:
    def __init__(self):
        self._texts = list(_WRITTEN)
        self._ids = {text: i for i, text in enumerate(self._texts)}
        self._random = random.Random(0)

    def encode(self, prompt):
        if not isinstance(prompt, str):
            return prompt
        pieces = _TOKEN.findall(prompt)
        for piece in sorted(set(pieces) - self._ids.keys()):
            self._ids[piece] = len(self._texts)
            self._texts.append(piece)
        return [self._ids[piece] for piece in pieces]

    def answer_at_once(self, path, body):
        """The reply to anything but a completion or /metrics. None for an unknown path."""
        if path == "/v1/models":
            return {"data": [{"id": NAME, "owned_by": "vllm", "max_model_len": 32768}]}
        if path == "/tokenize" and "prompt" in body:
            tokens = self.encode(body["prompt"])
            return {"tokens": tokens, "count": len(tokens), "max_model_len": 32768}
        if path == "/detokenize":
            return {"prompt": "".join(self._texts[i] for i in body["tokens"])}
        return None

    def complete(self, body):
        """The reply, and each sequence's prompt and written tokens."""
        prompts = [self.encode(prompt) for prompt in body["prompt"]]
        allowed = body.get("allowed_token_ids") or range(len(_WRITTEN))
        sequences = [
            (prompt, self._random.choices(allowed, k=body.get("max_tokens", 16)))
            for prompt in prompts
            for _ in range(body.get("n", 1))
        ]
        usage = {
            "prompt_tokens": sum(map(len, prompts)),
            "completion_tokens": sum(len(written) for _, written in sequences),
        }
        choices = [self._choice(i, *each, body) for i, each in enumerate(sequences)]
        usage["total_tokens"] = sum(usage.values())
        return {"model": NAME, "choices": choices, "usage": usage}, sequences

    def _every_token(self):
        """Each is half as likely as the one before."""
        order = self._random.sample(range(len(_WRITTEN)), len(_WRITTEN))
        return {f"token_id:{token}": -math.log(2) * rank for rank, token in enumerate(order, 1)}

    def _choice(self, index, prompt, written, body):
        texts = [self._texts[i] for i in written]
        logprobs = None
        if body.get("logprobs") is not None:
            values = [-5 * self._random.random() for _ in written]
            top = [{text: value} for text, value in zip(texts, values, strict=True)]
            for token in body.get("logprob_token_ids", ()):
                top[0][f"token_id:{token}"] = -1.5 - 2 * self._random.random()
            if body["logprobs"] >= len(_WRITTEN):
                top = [self._every_token()]
            logprobs = {
                "text_offset": list(itertools.accumulate(map(len, texts))),
                "token_logprobs": values,
                "tokens": texts,
                "top_logprobs": top,
            }
        with_ids, prompt_logprobs = body.get("return_token_ids"), None
        if body.get("prompt_logprobs") is not None:
            prompt_logprobs = [None, *({token: {"logprob": -3.0}} for token in prompt[1:])]
        return {
            "index": index,
            "text": "".join(texts),
            "logprobs": logprobs,
            "finish_reason": "length",
            "stop_reason": None,
            "token_ids": written if with_ids else None,
            "prompt_logprobs": prompt_logprobs,
            "prompt_token_ids": prompt if with_ids else None,
        }
