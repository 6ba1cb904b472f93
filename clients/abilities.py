"""What a server has been found able to do."""

from dataclasses import dataclass, field
from typing import Literal

from loomwork.clients.wire import MAX_CHOICES, MAX_PROMPTS

type Dialect = Literal["vllm", "llama.cpp", "openai", "completions", "chat"]
type Judging = Literal["exact", "top_logprobs", "votes"]

# The fields of a `Sampling` that are no part of OpenAI's API, and the values that switch them off.
EXTENSIONS = {"top_k": 0, "min_tokens": 0, "repetition_penalty": 1.0}


@dataclass(frozen=True)
class Route:
    """What a server does with one kind of prompt."""

    extensions: frozenset[str]
    judging: Judging  # the best that it offers


@dataclass(frozen=True)
class Abilities:
    """Servers with equal abilities can be replicas of one model."""

    dialect: Dialect
    text: Route | None  # for a prompt to continue
    dialogue: Route | None = None  # for messages, to which the server applies its template
    max_batch_prompts: int = 1
    max_choices: int = field(default=1, compare=False)  # for one prompt in one request

    @property
    def has_tokenizer(self) -> bool:
        return self.dialect in ("vllm", "llama.cpp")

    def route(self, chat: bool) -> Route:
        """With a tokenizer, a chat template is applied beforehand and its result is continued."""
        route = self.dialogue if chat and not self.has_tokenizer else self.text
        assert route
        return route


VLLM = Abilities("vllm", Route(frozenset(EXTENSIONS), "exact"), None, MAX_PROMPTS, MAX_CHOICES)
