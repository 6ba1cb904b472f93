"""The odds of named answers, from a server that lists only its most likely tokens."""

import math
from collections.abc import Iterable

from loomwork.clients.errors import BadReply
from loomwork.clients.requests import Reading, Readout
from loomwork.clients.wire import is_logprob

_MIN_PROBABILITY = 1e-9
_WHOLE_MASS = 0.99
# A leading space, as it is decoded and as SentencePiece and byte-level vocabularies spell it.
_SPACES = (" ", "\u2581", "\u0120")


def reading_from(
    url: str, top: Iterable[tuple[str, float | None]], readout: Readout, num_prompt_tokens: int
) -> Reading:
    """`top` is pairs and no mapping, since two tokens can have one text."""
    top = list(top)
    listed = [(_word(token), math.exp(value)) for token, value in top if is_logprob(value)]
    if not listed:
        raise BadReply(f"{url} sent no top log-probabilities")
    chances = [chance for _, chance in listed]
    # OpenAI pads a list that has all the mass with -9999, and vLLM puts it in place of real values.
    if len(listed) < len(top) and sum(chances) < _WHOLE_MASS:
        raise BadReply(f"{url} sent top log-probabilities with entries missing")
    if_unlisted = min(min(chances), 1 - sum(chances))
    found = [sum(p for word, p in listed if word in answer) for answer in readout.answers]
    logprobs = [math.log(p or max(_MIN_PROBABILITY, if_unlisted)) for p in found]
    return Reading(logprobs, num_prompt_tokens, coverage=sum(found))


def _word(token: str) -> str:
    return (token[1:] if token.startswith(_SPACES) else token).lower()
