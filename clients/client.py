"""What the replica pool needs of a dialect."""

from collections.abc import Sequence
from typing import Protocol

from loomwork.clients.http import Transport
from loomwork.clients.requests import Prompt, Reading, Readout, Sample, Sampling, Usage


class Client(Protocol):
    """One model on one server. No method retries."""

    transport: Transport
    model: str
    usage: Usage  # all that this client has had answered, by the server's count

    async def sample(self, prompts: Sequence[Prompt], sampling: Sampling) -> list[list[Sample]]: ...

    async def read(self, prompts: Sequence[Prompt], readout: Readout) -> list[Reading]: ...

    async def verify(self) -> None:
        """Raise unless the server answers, with the same model as at the start."""
