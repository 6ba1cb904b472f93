"""Preference pairs, and whether length alone would tell their sides apart."""

import math
from collections.abc import Iterable, Iterator
from operator import attrgetter

from loomwork.orchestrator.exports.report import Lengths
from loomwork.orchestrator.exports.runs import Response, Row, by_prompt, by_source, unlike
from loomwork.orchestrator.exports.shapes.common import Example, Shaping

_VALUE = attrgetter("value")
# A share of pairs is called biased if it is this far from a half, and chance would not do that.
_BIAS, _BIAS_DEVIATIONS = 0.1, 2


def dpo(rows: Iterable[Row], shaping: Shaping) -> Iterator[Example]:
    count, num_longer, chosen_chars, rejected_chars = 0, 0.0, 0, 0
    for repeats in by_source(rows):
        for chosen, rejected in _pairs(repeats, shaping):
            ours, theirs = len(chosen.text), len(rejected.text)
            count, num_longer = count + 1, num_longer + (0.5 if ours == theirs else ours > theirs)
            chosen_chars, rejected_chars = chosen_chars + ours, rejected_chars + theirs
            yield {
                "prompt": shaping.prompt(chosen),
                "chosen": shaping.completion(chosen),
                "rejected": shaping.completion(rejected),
                **shaping.framing(chosen),
            }
    if count:
        share = num_longer / count
        is_biased = abs(share - 0.5) > max(_BIAS, _BIAS_DEVIATIONS * 0.5 / math.sqrt(count))
        means = chosen_chars / count, rejected_chars / count
        shaping.report.lengths = Lengths(*means, share, is_biased)


def _pairs(repeats: list[Row], shaping: Shaping) -> Iterator[tuple[Response, Response]]:
    """The best result goes with the worst response, the second with the next, and so on."""
    sieve, margin = shaping.sieve, shaping.options.min_margin or 0
    results = by_prompt(sieve.sift(each for row in repeats for each in row.results()))
    leaves = (each for row in repeats for each in row.leaves())
    if repeats[0].run.is_vote:  # a response with the winning answer is no worse than another
        leaves = (each for each in leaves if each.is_outvoted)
    others = by_prompt(each for each in leaves if not sieve.flaw(each, is_rival=True))
    for key, group in results.items():
        rivals = unlike(sorted(others.get(key, ()), key=_VALUE, reverse=True))
        rejected = set[str]()
        for chosen in sieve.without_copies(sorted(group, key=_VALUE, reverse=True)):
            if chosen.text in rejected:
                continue
            is_fit = chosen.has_ended and chosen.is_good(-math.inf)
            is_pair = is_fit and rivals and rivals[-1].text != chosen.text
            if not is_pair or (lead := chosen.value - rivals[-1].value) <= 0:
                sieve.taken["unpaired"] += 1
            elif lead < margin:
                sieve.taken["margin"] += 1
            else:
                rejected.add(rivals[-1].text)
                yield chosen, rivals.pop()
