"""The constraint task's verifier."""

import re

MAX_LETTERS = 6


def long_words(prompt, response, row):
    """Minus the number of words that are too long, so 0 is a pass."""
    return -sum(len(word) > MAX_LETTERS for word in re.findall(r"[^\W\d_]+", response))
