"""The query that reads a head at several places of one prompt."""

from msgspec import Struct


class TokenLogits(Struct, frozen=True, tag=True):
    """Read the outputs of a token classifier's head, before any softmax."""
