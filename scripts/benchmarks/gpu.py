"""The local process on a GPU beside plain batched transformers, on a Llama with random weights."""

import argparse
import json
import logging
import os
import random
import tempfile
import time
from collections.abc import Callable
from functools import partial
from statistics import median
from unittest.mock import patch
from urllib.request import Request, urlopen

import torch
from common import describe_machine, local_process, per_second, print_table, spread
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig
from workload import draw_words, fresh_prompts, run_loomwork, standard_job

from loomwork.orchestrator.settings.models import DEFAULT_TOP_K

# Those of Llama 3.2 1B and Llama 3.1 8B.
SHAPES = {
    "1B": {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16},
    "8B": {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32},
}
JOB = standard_job()
JUDGE_BATCH = 128
NUM_STREAMED, LONG_PROMPT = 128, 32_000


def save_model(folder: str, size: str, tokenizer_name: str) -> None:
    tokenizer = AutoTokenizer.from_pretrained(tokenizer_name)
    config = LlamaConfig(
        **SHAPES[size],
        num_key_value_heads=8,
        vocab_size=len(tokenizer),
        max_position_embeddings=2**17,
        tie_word_embeddings=size == "1B",
    )
    with torch.device("cuda"):
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


class Plain:
    """`generate` for each expansion and padded batches for the questions, with no sharing."""

    def __init__(self, folder: str, batch_prompts: int) -> None:
        self._tokenizer = AutoTokenizer.from_pretrained(folder, padding_side="left")
        self._model = AutoModelForCausalLM.from_pretrained(folder, device_map="cuda")
        self._batch_prompts = batch_prompts

    @torch.inference_mode()
    def search(self, prompts: list[str]) -> int:
        """Only one batch of them, since the next would go at the same rate."""
        prompts, n = prompts[: self._batch_prompts], JOB.search.n_expand
        texts = [""] * len(prompts)
        for _ in range(JOB.search.budget // n):
            inputs = self._encode([a + b for a, b in zip(prompts, texts, strict=True)])
            written = self._generate(JOB.generator.step_tokens, num_return_sequences=n, **inputs)
            steps = self._tokenizer.batch_decode(written)
            children = [(prompts[i // n], texts[i // n] + step) for i, step in enumerate(steps)]
            best = self._score(children).view(len(prompts), n, -1).sum(2).argmax(1).tolist()
            texts = [children[i * n + j][1] for i, j in enumerate(best)]
        return len(prompts) * JOB.search.budget

    def complete(self, prompt: list[int], num_tokens: int) -> None:
        self._generate(num_tokens, input_ids=torch.tensor([prompt], device="cuda"))

    @torch.inference_mode()
    def logprobs(self, texts: list[list[int]], dtype: torch.dtype) -> torch.Tensor:
        """Of each text's last `NUM_STREAMED` tokens. The model keeps this dtype."""
        for parameter in self._model.parameters():  # and the rotary frequencies stay in float32
            parameter.data = parameter.data.to(dtype)
        token_ids = torch.tensor(texts, device="cuda")
        logits = self._model(token_ids[:, :-1], logits_to_keep=NUM_STREAMED, use_cache=False).logits
        return logits.float().log_softmax(-1).gather(2, token_ids[:, -NUM_STREAMED:, None])[..., 0]

    def _generate(self, num_tokens: int, **inputs: object) -> list[list[int]]:
        lengths = {"min_new_tokens": num_tokens, "max_new_tokens": num_tokens}
        output = self._model.generate(
            **inputs, **lengths, do_sample=True, top_k=DEFAULT_TOP_K, pad_token_id=0
        )
        return output[:, -num_tokens:].tolist()

    def _score(self, children: list[tuple[str, str]]) -> torch.Tensor:
        [scorer] = JOB.scorer
        yes, no = self._tokenizer.convert_tokens_to_ids(["yes", "no"])
        texts = [
            scorer.template.format(prompt=prompt, response=response, question=question)
            for prompt, response in children
            for question in scorer.questions
        ]
        odds = []
        for start in range(0, len(texts), JUDGE_BATCH):
            inputs = self._encode(texts[start : start + JUDGE_BATCH])
            logits = self._model(**inputs, logits_to_keep=1, use_cache=False).logits[:, 0]
            odds.append(logits[:, yes] - logits[:, no])
        return torch.cat(odds)

    def _encode(self, texts: list[str]) -> dict[str, torch.Tensor]:
        return self._tokenizer(texts, padding=True, return_tensors="pt").to("cuda")


def complete(url: str, prompt: list[int], num_tokens: int, **fields: object) -> list[dict]:
    lengths = {"min_tokens": num_tokens, "max_tokens": num_tokens}
    body = json.dumps({"prompt": prompt, "top_k": DEFAULT_TOP_K, **lengths, **fields}).encode()
    request = Request(f"{url}/v1/completions", body, {"Content-Type": "application/json"})
    with urlopen(request) as response:
        return json.load(response)["choices"]


def print_errors(plain: Plain, prompt: list[int], choices: dict[str, list[dict]]) -> None:
    texts = {name: [prompt + each["token_ids"] for each in own] for name, own in choices.items()}
    texts["transformers"] = texts["Loomwork"]
    found = {"transformers": plain.logprobs(texts["transformers"], torch.bfloat16).cpu()}
    for name, own in choices.items():
        found[name] = torch.tensor([each["logprobs"]["token_logprobs"] for each in own])
    errors = {
        name: (logprobs - plain.logprobs(texts[name], torch.float32).cpu()).abs()
        for name, logprobs in found.items()
    }
    print_table(
        ["Log-probabilities against float32", "Mean error", "Largest"],
        [[name, f"{each.mean():.3f}", f"{each.max():.3f}"] for name, each in errors.items()],
    )


def measure(
    search: Callable[[list[str]], int], complete: Callable[[list[int], int], object], rounds: int
) -> dict[str, list[float]]:
    def nodes(num_prompts: int) -> float:
        return per_second(search, fresh_prompts(draw_words(num_prompts, 170)))

    def tokens(num_read: int, num_written: int) -> float:
        prompt, start = random.choices(range(10_000), k=num_read), time.perf_counter()
        complete(prompt, num_written)
        return max(num_read, num_written) / (time.perf_counter() - start)

    loads = {
        "8 prompts, nodes/s": partial(nodes, 8),
        "128 prompts, nodes/s": partial(nodes, 128),
        "One sequence, tokens written/s": partial(tokens, 16, NUM_STREAMED),
        f"A prompt of {LONG_PROMPT:,} tokens, tokens read/s": partial(tokens, LONG_PROMPT, 1),
    }
    nodes(8)  # warms it up
    return {name: [load() for _ in range(rounds)] for name, load in loads.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("size", choices=SHAPES)
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM3-3B", help="like Llama 3's")
    parser.add_argument("--batch-prompts", type=int, default=32, help="for transformers")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    logging.disable(logging.WARNING)
    torch.backends.cuda.enable_cudnn_sdp(False)  # it plans anew for every length
    with tempfile.TemporaryDirectory() as folder:
        save_model(folder, options.size, options.tokenizer)
        torch.cuda.empty_cache()  # so that the local process gets its default cache
        prompt, figures, choices = random.choices(range(10_000), k=500), {}, {}
        # Triton cannot run with no compiler and nothing compiled.
        no_triton = {"CC": "false", "TRITON_CACHE_DIR": f"{folder}/triton"}
        for name, variables in {"Without kernels": no_triton, "Loomwork": {}}.items():
            with patch.dict(os.environ, variables), local_process(folder) as url:
                # Random weights answer neither yes nor no.
                overrides = {"generator.model": folder, "scorer.min_coverage": 0}
                search = partial(run_loomwork, url, overrides=overrides)
                figures[name] = measure(search, partial(complete, url), options.rounds)
                fields = {"n": 16, "logprobs": 0, "return_token_ids": True}
                choices[name] = complete(url, prompt, NUM_STREAMED, **fields)
        plain = Plain(folder, options.batch_prompts)
        theirs = measure(plain.search, plain.complete, options.rounds)
    print(f"{torch.cuda.get_device_name()}, {describe_machine('torch', 'transformers', 'triton')}")
    print_table(
        ["Load", "transformers", *figures, "Ratio of medians"],
        [
            [
                load,
                *(spread(each[load], 0) for each in (theirs, *figures.values())),
                f"{median(figures['Loomwork'][load]) / median(theirs[load]):.1f}",
            ]
            for load in theirs
        ],
    )
    print_errors(plain, prompt, choices)


if __name__ == "__main__":
    main()
