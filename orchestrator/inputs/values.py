"""Makes Python's values into the JSON data that a row is kept as."""

from collections.abc import Mapping
from os import PathLike, fspath
from typing import Any

import msgspec


def as_json(value: Any) -> Any:
    """A copy. NaN becomes None, a date its ISO text, and bytes base64."""
    return _decode(_encode(value))


def _simpler(value: Any) -> Any:
    if type(value).__name__ in ("NAType", "NaTType"):  # a missing cell in pandas
        return None
    for method in ("tolist", "isoformat", "model_dump"):  # NumPy, pandas and pydantic
        if hasattr(value, method):
            return getattr(value, method)()
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, PathLike):
        return fspath(value)
    raise TypeError(f"it holds a value of type {type(value).__name__}")


_encode = msgspec.json.Encoder(enc_hook=_simpler).encode
_decode = msgspec.json.Decoder().decode
