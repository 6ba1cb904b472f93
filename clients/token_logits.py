"""The query that reads a head at several places of one prompt."""

from msgspec import Struct


class TokenLogits(Struct, frozen=True, tag=True):
    """Read a token classifier's outputs, before any softmax, wherever a prompt has `token_id`.

    The reading holds those of the first place, then those of the second, and so on. The places go
    by a token rather than by number, so that unlike prompts can share a query, and so a batch.
    """

    token_id: int
    num_outputs: int
