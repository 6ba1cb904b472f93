"""Stable hashes. Run folders store them, so a change here is a change of format."""

from hashlib import blake2b

import msgspec

_encode = msgspec.msgpack.Encoder().encode


def digest(*values: object) -> bytes:
    return blake2b(_encode(values), digest_size=16).digest()


def row_digest(row: object) -> bytes:
    """Of the row as JSON, whatever the order of its keys."""
    return digest(msgspec.json.encode(row, order="sorted"))


def uniform(*values: object) -> float:
    """A number strictly between 0 and 1 that depends on the values alone."""
    return (int.from_bytes(digest(*values)[:6]) + 0.5) / 2**48
