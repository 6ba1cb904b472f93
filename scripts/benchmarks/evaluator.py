"""Responses scored per second against a ten-question rubric, with nothing generated."""

import argparse
import logging
import random
from functools import partial

import torch
from common import (
    describe_machine,
    local_process,
    per_second,
    print_table,
    ratios,
    spread,
    take_turns,
)
from peers import Server, run_peer
from transformers import AutoModelForCausalLM, AutoTokenizer
from workload import VOCABULARY, draw_words, fresh_prompts, standard_job

MORE_QUESTIONS = [
    "Does the passage follow on from the prompt?",
    "Is the passage written in correct, natural English?",
    "Does the passage have a character who wants something?",
    "Would a reader want to know what happens next?",
    "Is the passage suitable for children?",
    "Does the passage show events instead of summarising them?",
    "Is the setting of the passage described in concrete detail?",
]
QUESTIONS = standard_job().scorer[0].questions + MORE_QUESTIONS
JOB = standard_job({"scorer.questions": QUESTIONS})
NUM_PROMPTS, NUM_RESPONSES, RESPONSE_WORDS = 8, 16, 30
PADDED_BATCH = 16
LOCAL = "Loomwork's local process"


def draw_responses(count: int) -> list[str]:
    return [" ".join(random.choices(VOCABULARY.split(), k=RESPONSE_WORDS)) for _ in range(count)]


def on_a_server(url: str, word_lists: list[list[str]]) -> int:
    """Both servers get the same requests: one for each prompt, all at once."""

    async def score(server: Server, prompt: str) -> None:
        await server.score(prompt, draw_responses(NUM_RESPONSES))

    return run_peer(score, url, JOB, fresh_prompts(word_lists))


class Padded:
    """Stock transformers in bfloat16, with logits at the last position only."""

    def __init__(self) -> None:
        name = JOB.generator.model
        self._tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left")
        self._model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)

    @torch.inference_mode()
    def __call__(self, num_responses: int) -> int:
        """It shares nothing, so its rate needs fewer responses to measure."""
        prompts = fresh_prompts(draw_words(num_responses, 170))
        texts = [
            JOB.scorer[0].template.format(prompt=prompt, response=response, question=question)
            for prompt, response in zip(
                sorted(prompts, key=len), draw_responses(num_responses), strict=True
            )
            for question in QUESTIONS
        ]
        for start in range(0, len(texts), PADDED_BATCH):
            batch = texts[start : start + PADDED_BATCH]
            inputs = self._tokenizer(batch, padding=True, return_tensors="pt")
            logits = self._model(**inputs, logits_to_keep=1, use_cache=False).logits
            logits.float().log_softmax(-1)
        return num_responses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--server", required=True, help="vLLM, serving the workload's model")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    logging.disable(logging.WARNING)
    padded, word_lists = Padded(), draw_words(NUM_PROMPTS, 170)
    with local_process(JOB.generator.model, "--dtype", "bfloat16") as local:
        systems = {
            "Padded transformers batches": partial(per_second, padded, 8),
            "vLLM": partial(per_second, on_a_server, options.server, word_lists),
            LOCAL: partial(per_second, on_a_server, local, word_lists),
        }
        take_turns(systems, 1)  # warms each up
        rates = take_turns(systems, options.rounds)
    print(describe_machine("torch", "transformers"))
    print_table(
        ["Evaluator", "Responses/s", "The local process is faster by"],
        [
            [name, spread(own, 2), spread(ratios(rates[LOCAL], own), 2)]
            for name, own in rates.items()
        ],
    )


if __name__ == "__main__":
    main()
