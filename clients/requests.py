"""What the orchestrator asks of a model and what it gets back, in no server's dialect."""

from typing import Literal, TypeAlias

from msgspec import Struct

Prompt: TypeAlias = str | tuple[int, ...]
Message: TypeAlias = dict[str, str]

# What a decoder writes in place of a character whose last bytes are still to come.
REPLACEMENT = "\ufffd"


_CHARS_PER_TOKEN = 4


def estimate_tokens(prompt: Prompt) -> int:
    return len(prompt) // _CHARS_PER_TOKEN + 1 if isinstance(prompt, str) else len(prompt)


class Usage(Struct):
    generated_tokens: int = 0
    prompt_tokens: int = 0


class Sampling(Struct, frozen=True):
    """Continue a prompt `n` times."""

    n: int = 1
    max_tokens: int = 1
    min_tokens: int = 0
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    repetition_penalty: float = 1.0
    stop: tuple[str, ...] = ()


class Sample(Struct, frozen=True):
    """One continuation. `text` ends with the stop string if a server found one, and has no EOS.

    `token_ids` and `logprobs` include whatever ended it. If `ends_mid_character`, `text` may lack
    its last characters.
    """

    text: str
    token_ids: list[int]
    logprobs: list[float]
    finish: Literal["eos", "stop", "length"]
    ends_mid_character: bool = False


class Readout(Struct, frozen=True):
    """Read the log-probabilities of named tokens in the position after a prompt."""

    token_ids: tuple[int, ...]
    add_special_tokens: bool = True


class Reading(Struct, frozen=True):
    """Finite log-probabilities, in the order of the readout's `token_ids`."""

    logprobs: list[float]
    num_prompt_tokens: int
