"""The methods as they are usually written: transformers, one prompt at a time, with KV caches."""

import math
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from loomwork.servers.engine.hardware import detect
from pairs.work import SMALL, UNTUNED, fresh_system

_TOP_K = 50  # Loomwork's default


class Plain:
    def __init__(self, large: str) -> None:
        self._tokenizer = AutoTokenizer.from_pretrained(large)
        self._large, self._small, self._untuned = (
            AutoModelForCausalLM.from_pretrained(name, dtype=detect().fast_dtype)
            for name in (large, SMALL, UNTUNED)
        )

    @torch.inference_mode()
    def write(
        self, method: str, prompts: list[str], num_tokens: int, temperature: float = 0
    ) -> int:
        """Returns the number of tokens. Any other method is the large model alone."""
        total = 0
        for prompt in prompts:
            turns = [("system", fresh_system()), ("user", prompt)]
            inputs = self._tokenizer.apply_chat_template(
                [{"role": role, "content": text} for role, text in turns],
                add_generation_prompt=True,
                return_tensors="pt",
            )
            if method in ("oracle", "contrastive", "proxy"):
                total += len(self._greedy(method, inputs["input_ids"], num_tokens))
                continue
            options: dict[str, Any] = {"min_new_tokens": num_tokens, "max_new_tokens": num_tokens}
            if temperature:
                options |= {"do_sample": True, "temperature": temperature, "top_k": _TOP_K}
            if method == "speculative":
                options["assistant_model"] = self._small
            output = self._large.generate(**inputs, **options)
            total += output.shape[1] - inputs["input_ids"].shape[1]
        return total

    def _greedy(self, method: str, new: torch.Tensor, num_tokens: int) -> list[int]:
        models = [self._large, self._small] + [self._untuned] * (method == "proxy")
        caches, tokens = [None] * len(models), []
        while len(tokens) < num_tokens:
            outputs = [
                model(new, cache=cache, logits_to_keep=1)
                for model, cache in zip(models, caches, strict=True)
            ]
            caches = [output.cache for output in outputs]
            logits, small, *untuned = (output.logits[0, -1].float() for output in outputs)
            logits[self._tokenizer.eos_token_id] = -math.inf
            if method == "contrastive":
                is_plausible = logits >= logits.max() + math.log(0.1)
                logits = (1.5 * logits - 0.5 * small).where(is_plausible, -math.inf)
            elif method == "proxy":
                logits += small - untuned[0]
            new = logits.argmax().view(1, 1)
            tokens.append(new.item())
        return tokens
