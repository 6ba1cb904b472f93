"""What the replica pool, a model and a tokenizer need of a dialect."""

from collections.abc import AsyncGenerator, Sequence
from typing import Protocol

from loomwork.clients.abilities import Abilities
from loomwork.clients.http import Transport
from loomwork.clients.requests import (
    Framing,
    Message,
    Prompt,
    Reading,
    Readout,
    Sample,
    Sampling,
    Usage,
)
from loomwork.clients.wire import Choice


class Client(Protocol):
    """One model on one server. No method retries."""

    transport: Transport
    model: str
    usage: Usage  # all that this client has had answered, by the server's count

    async def sample(self, prompts: Sequence[Prompt], sampling: Sampling) -> list[list[Sample]]: ...

    async def read(self, prompts: Sequence[Prompt], readout: Readout) -> list[Reading]: ...

    async def verify(self) -> None:
        """Raise unless the server answers, with the same model as at the start."""


class Speaker(Client, Protocol):
    abilities: Abilities

    def stream(self, prompt: Prompt, sampling: Sampling) -> AsyncGenerator[Choice]:
        """One sample, in pieces as it is written. Closing this frees the server's work."""


class Tokenizing(Client, Protocol):
    async def tokenize(self, text: str, add_special_tokens: bool) -> list[int]: ...

    async def tokenize_chat(
        self, messages: list[Message], is_open: bool, framing: Framing
    ) -> list[int]:
        """An open conversation ends with the generation prompt."""

    async def detokenize(self, token_ids: Sequence[int]) -> str: ...
