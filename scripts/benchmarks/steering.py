"""The gain of the README's first example over unsearched sampling, on other prompts.

Both are scored by Flan-T5, which the search never sees, in plain transformers.
"""

import argparse
import random
from statistics import fmean, quantiles

import torch
from common import HERE, describe_machine
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

import loomwork

JOB_FILE = HERE.parents[1] / "examples/stories.toml"
REFEREE = "google/flan-t5-base"
PLACES = (
    *("in a kitchen", "on a mountain", "in a desert", "in a library", "on a ship", "in a cave"),
    *("on a country road", "in an attic", "at a market", "on a rooftop", "in a snowstorm"),
    *("at a railway station", "in an orchard", "in a castle", "on an island", "in a back alley"),
    *("at a campsite", "in a lighthouse", "on a bridge", "in a schoolyard", "in a graveyard"),
    *("in a valley", "at a harbour", "in a cottage"),
)
NUM_PLAIN_SAMPLES = 4
NUM_RESAMPLES = 10_000


class Referee:
    def __init__(self, question: str) -> None:
        self._question = question
        self._tokenizer = AutoTokenizer.from_pretrained(REFEREE)
        self._model = AutoModelForSeq2SeqLM.from_pretrained(REFEREE)
        self._answer_ids = [self._tokenizer.encode(word)[0] for word in ("yes", "no")]

    @torch.inference_mode()
    def log_odds(self, text: str) -> float:
        prompt = f"Story: {text}\n\n{self._question} Answer yes or no."
        start = torch.tensor([[self._model.config.decoder_start_token_id]])
        inputs = self._tokenizer(prompt, return_tensors="pt")
        yes, no = self._model(**inputs, decoder_input_ids=start).logits[0, 0, self._answer_ids]
        return float(yes - no)


def with_interval(values: list[float]) -> str:
    """The mean, and a 95% bootstrap interval over prompts."""
    means = [fmean(random.choices(values, k=len(values))) for _ in range(NUM_RESAMPLES)]
    low, *_, high = quantiles(means, n=40)
    return f"{fmean(values):.2f} ({low:.2f} to {high:.2f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--show", action="store_true", help="print each text with its score")
    options = parser.parse_args()
    rows = [{"prompt": f"Write a one-sentence story set {place}."} for place in PLACES]
    weave = loomwork.load_job(JOB_FILE)
    sampling = {"strategy": "best_of_n", "results": NUM_PLAIN_SAMPLES}
    plain = loomwork.load_job(JOB_FILE, [("scorer", []), ("search", sampling)])
    runs = {"Unsearched": loomwork.run(plain, rows), "Weave": loomwork.run(weave, rows)}

    referee = Referee(weave.scorer[0].questions[0])
    odds, shares, tokens = {}, {}, {}
    for name, records in runs.items():
        texts = [[result["text"] for result in record["results"]] for record in records]
        scores = [[referee.log_odds(text) for text in each] for each in texts]
        odds[name] = [fmean(each) for each in scores]
        shares[name] = [fmean(score > 0 for score in each) for each in scores]
        tokens[name] = fmean(r["usage"]["generated_tokens"] / len(r["results"]) for r in records)
        if options.show:
            for text, score in zip(texts, scores, strict=True):
                print(f"{name} {score[0]:+.1f} {text[0]!r}")
    for table in (odds, shares):
        table["Gain"] = [b - a for a, b in zip(table["Unsearched"], table["Weave"], strict=True)]

    print(describe_machine("torch", "transformers"))
    print("| | Share answered yes | Log-odds of yes | Tokens generated per result |")
    print("|---|---|---|---|")
    for name in odds:
        cost = f"{tokens[name]:.0f}" if name in tokens else ""
        print(f"| {name} | {with_interval(shares[name])} | {with_interval(odds[name])} | {cost} |")


if __name__ == "__main__":
    main()
