"""Best-first search as it is usually written: plain transformers, one expansion at a time."""

import copy
import heapq
import inspect
import math
import time
from dataclasses import dataclass
from statistics import median
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from loomwork.clients.requests import REPLACEMENT
from loomwork.clients.stops import find_stop

_FIRST_SORTED = 32


@dataclass
class Prefix:
    """Its next tokens are sorted, queued and decoded only as far as the search gets."""

    token_ids: tuple[int, ...]
    logprob: float
    cache: Any
    next_logprobs: torch.Tensor
    likeliest: tuple[tuple[float, int], ...] = ()

    def entry(self, rank: int) -> tuple:
        if rank == len(self.likeliest):
            count = min(max(_FIRST_SORTED, 4 * rank), len(self.next_logprobs))
            logprobs, token_ids = (each.tolist() for each in self.next_logprobs.topk(count))
            # So that tokens which tie keep their ranks in a longer list.
            known = set(self.likeliest)
            self.likeliest += tuple(
                p for p in zip(logprobs, token_ids, strict=True) if p not in known
            )
        logprob, token_id = self.likeliest[rank]
        return -(self.logprob + logprob), (*self.token_ids, token_id), rank, self


class Sequential:
    def __init__(self, name: str, dtype: str, stops: list[str], max_tokens: int) -> None:
        self._model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
        self._tokenizer = AutoTokenizer.from_pretrained(name)
        parameters = inspect.signature(self._model.forward).parameters
        self._cache_name = "cache" if "cache" in parameters else "past_key_values"
        self._stops = stops
        self._max_tokens = max_tokens

    def search(self, prompt: str, num_results: int) -> tuple[dict[str, float], int]:
        """Each text's log-probability, the likeliest first, and the number of expansions."""
        heap = [Prefix((), 0.0, *self._forward(self._tokenizer.encode(prompt))).entry(0)]
        masses: dict[str, float] = {}
        num_expansions = 1
        while len(masses) < num_results:
            cost, token_ids, rank, parent = heapq.heappop(heap)
            if rank + 1 < len(parent.next_logprobs):
                heapq.heappush(heap, parent.entry(rank + 1))
            if (text := self._completion(token_ids)) is None:
                child = Prefix(token_ids, -cost, *self._forward([token_ids[-1]], parent.cache))
                heapq.heappush(heap, child.entry(0))
                num_expansions += 1
            elif text:
                masses[text] = masses.get(text, 0.0) + math.exp(-cost)
        ranked = sorted(masses, key=masses.__getitem__, reverse=True)
        return {text: math.log(masses[text]) for text in ranked}, num_expansions

    def seconds_per_expansion(self, prompt: str) -> float:
        cache, _ = self._forward(self._tokenizer.encode(prompt))
        times = []
        for token_id in range(1000, 1020):
            start = time.perf_counter()
            self._forward([token_id], cache)
            times.append(time.perf_counter() - start)
        return median(times)

    @torch.inference_mode()
    def _forward(self, token_ids: list[int], cache: Any = None) -> tuple[Any, torch.Tensor]:
        if cache is not None:  # a layer replaces its tensors as it grows, so they need no copy
            cache = copy.copy(cache)
            cache.layers = [copy.copy(layer) for layer in cache.layers]
        output = self._model(
            torch.tensor([token_ids]), logits_to_keep=1, **{self._cache_name: cache}
        )
        return output[self._cache_name], output.logits[0, -1].float().log_softmax(-1)

    def _completion(self, token_ids: tuple[int, ...]) -> str | None:
        is_eos = token_ids[-1] == self._tokenizer.eos_token_id
        text = self._tokenizer.decode(token_ids[:-1] if is_eos else token_ids).rstrip(REPLACEMENT)
        if found := find_stop(text, self._stops, 0):
            return text[: found.start].strip()
        return text.strip() if is_eos or len(token_ids) == self._max_tokens else None
