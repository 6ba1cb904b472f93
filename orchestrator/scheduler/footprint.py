"""How much of a server's KV cache a search needs, measured as it runs and foreseen from others.

A cache drops what was used longest ago. So a tree's prefixes survive if everything that the live
trees touch between two uses fits: for each tree, one wave of samples and one of readings.
A search that never comes back to a prefix, as plain sampling does not, needs none.
"""

from loomwork.clients.requests import Prompt, Reading, Sample, estimate_tokens

# Until a search has ended, nothing says how trees grow, so each is given this many times its
# prompt. The small first wave also brings the first results early.
_FIRST_GUESS = 10
_LEARNING_RATE = 0.2
# Measuring takes time, so after the first searches only one in a few is. The rest are foreseen.
_NUM_FIRST_MEASURED = 64
_MEASURE_ONE_IN = 4

type _Family = type  # of a reply: prompts of different families share no prefix


class Forecast:
    """What one model's searches have needed."""

    def __init__(self) -> None:
        # Whatever a prompt shares with another search's, such as a system prompt, is cached once.
        self.other_prompts: dict[_Family, Prompt] = {}
        self._last_opening: Prompt = ""
        self._num_begun = 0
        # What a tree needs: so many copies of its first prompt, and so many tokens besides.
        self._num_copies: float = _FIRST_GUESS
        self._extra_tokens = 0.0
        self._learning_rate = 1.0

    def begin(self, opening: Prompt) -> "Footprint":
        own_tokens = estimate_tokens(opening) * _own_share(opening, self._last_opening)
        self._last_opening = opening
        self._num_begun += 1
        is_measured = self._num_begun < _NUM_FIRST_MEASURED or not self._num_begun % _MEASURE_ONE_IN
        return Footprint(self, own_tokens, is_measured)

    def tokens_for(self, own_tokens: float) -> float:
        return self._num_copies * own_tokens + self._extra_tokens

    def learn(self, footprint: "Footprint") -> None:
        if footprint.has_waves:
            num_copies = len(footprint.reused)
            extra = sum(footprint.reused.values()) - num_copies * footprint.own_tokens
            self._num_copies += self._learning_rate * (num_copies - self._num_copies)
            self._extra_tokens += self._learning_rate * (extra - self._extra_tokens)
            self._learning_rate = _LEARNING_RATE


class Footprint:
    def __init__(self, forecast: Forecast, own_tokens: float, is_measured: bool) -> None:
        self.is_measured = is_measured
        self.own_tokens = own_tokens  # of its first prompt
        self.reused: dict[_Family, float] = {}  # the peak of each family that had a second wave
        self._peaks: dict[_Family, float] = {}
        self._forecast = forecast
        self._others: dict[_Family, Prompt] = {}
        self._wave: dict[_Family, tuple[Prompt, float]] = {}  # the last prompt, and the sum

    @property
    def num_tokens(self) -> float:
        return max(self._forecast.tokens_for(self.own_tokens), sum(self.reused.values()))

    @property
    def has_waves(self) -> bool:
        return bool(self._peaks)

    def add(self, prompt: Prompt, reply: Reading | list[Sample], block_tokens: int) -> None:
        family = type(reply)
        if family not in self._others:
            self._others[family] = self._forecast.other_prompts.get(family, "")
            self._forecast.other_prompts[family] = prompt
        if isinstance(reply, Reading):
            prompt_tokens, added = reply.num_prompt_tokens, block_tokens
        else:
            prompt_tokens = estimate_tokens(prompt)
            added = sum(sample.size + block_tokens for sample in reply)
        last, total = self._wave.get(family) or (self._others[family], 0.0)
        self._wave[family] = prompt, total + added + prompt_tokens * _own_share(prompt, last)

    def end_wave(self) -> None:
        for family, (_, total) in self._wave.items():
            if family in self._peaks:
                total = self.reused[family] = max(total, self._peaks[family])
            self._peaks[family] = total
        self._wave.clear()


def _own_share(prompt: Prompt, other: Prompt) -> float:
    """The share of `prompt` after the prefix that it has in common with `other`."""
    if not (prompt and isinstance(prompt, str | tuple) and isinstance(other, str | tuple)):
        return 1.0
    low, high = 0, min(len(prompt), len(other))
    while high - low > 16:  # a few tokens do not matter
        middle = (low + high) // 2
        if prompt[low:middle] == other[low:middle]:
            low = middle
        else:
            high = middle
    return 1 - low / len(prompt)
