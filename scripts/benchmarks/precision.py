"""What each dtype and quantisation costs a judge in exactness, and gives it in speed."""

import argparse
import asyncio
import logging
from collections.abc import Iterator
from statistics import fmean

from common import describe_machine, local_process, print_table
from judges import auc, score_cases

FORMS = {
    "float32": ["--dtype", "float32"],  # the reference
    "bfloat16": ["--dtype", "bfloat16"],
    "8bit": ["--quantize", "8bit"],
    "4bit": ["--quantize", "4bit"],
}


def measure(model: str, forms: list[str]) -> Iterator[list[str]]:
    exact: list[float] = []
    for form in dict.fromkeys(["float32", *forms]):
        with local_process(model, *FORMS[form]) as url:
            pairs, seconds = asyncio.run(score_cases(url))
        values = [score.value for yes, no in pairs for score in yes + no]
        exact = exact or values
        errors = [abs(value - true) for value, true in zip(values, exact, strict=True)]
        figures = len(values) / seconds, fmean(errors), max(errors), fmean(auc(*p) for p in pairs)
        yield [form, *(f"{figure:.2f}" for figure in figures)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--forms", nargs="+", choices=FORMS, default=list(FORMS))
    options = parser.parse_args()
    logging.disable(logging.WARNING)
    print(f"{options.model}; {describe_machine('torch', 'transformers', 'bitsandbytes')}")
    head = ["Weights", "Texts/s", "Mean score error", "Largest", "Mean AUC"]
    print_table(head, measure(options.model, options.forms))


if __name__ == "__main__":
    main()
