"""Writes Parquet. Its schema comes first, so the examples wait in a file until all are known."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import IO, Any

import msgspec
import pyarrow
from pyarrow import json, parquet

_GROUP_BYTES = 2**22
_MAX_KEYS = 1000  # in a column's objects. With more they are data, and each would be a column.
_FAULTS = (pyarrow.ArrowException, OverflowError, TypeError)
_decode_lines = msgspec.json.Decoder().decode_lines


def write_parquet(lines: IO[bytes], file: IO[bytes]) -> list[str]:
    """From JSON Lines. Returns the columns that had no one type, and were written as text."""
    types = _find_types(lines)
    mixed = [name for name, kind in types.items() if kind is None or _has_empty_struct(kind)]
    schema = pyarrow.schema(types | dict.fromkeys(mixed, pyarrow.string()))
    with parquet.ParquetWriter(file, schema, compression="zstd") as writer:
        for group in _groups(lines):
            writer.write_table(_parse(_with_texts(group, mixed) if mixed else group, schema))
    return mixed


def _find_types(lines: IO[bytes]) -> dict[str, Any]:
    """Not by Arrow's reader of JSON, which would take a text such as "2020-01-02" for a time."""
    types: dict[str, Any] = {}
    for group in _groups(lines):
        with suppress(*_FAULTS):
            if None not in types.values():
                _parse(group, pyarrow.schema(types))
                continue
        examples = _decode_lines(group)
        for name in dict.fromkeys(name for example in examples for name in example):
            values = [example.get(name) for example in examples]
            types[name] = _widened(types.get(name, pyarrow.null()), values)
    return types


def _groups(lines: IO[bytes]) -> Iterator[bytes]:
    lines.seek(0)
    while group := lines.read(_GROUP_BYTES):
        yield group if group.endswith(b"\n") else group + lines.readline()


def _parse(group: bytes, schema: Any) -> Any:
    return json.read_json(
        pyarrow.BufferReader(group),
        json.ReadOptions(use_threads=False, block_size=len(group)),
        json.ParseOptions(schema, unexpected_field_behavior="error"),
    )


def _widened(kind: Any, values: list[Any]) -> Any:
    """The type that holds these values as well, or None if there is none."""
    if kind is None or len(set(_keys_in(values))) > _MAX_KEYS:
        return None
    try:
        schemas = [pyarrow.schema({"": each}) for each in (kind, pyarrow.array(values).type)]
        schema = pyarrow.unify_schemas(schemas, promote_options="permissive")
        # It is stricter, and makes no number of a boolean.
        _parse(msgspec.json.Encoder().encode_lines([{"": value} for value in values]), schema)
    except _FAULTS:
        return None
    return schema.field(0).type


def _keys_in(values: Iterable[Any]) -> Iterator[str]:
    for value in values:
        if isinstance(value, dict):
            yield from value
            yield from _keys_in(value.values())
        elif isinstance(value, list):
            yield from _keys_in(value)


def _has_empty_struct(kind: Any) -> bool:
    inner = [kind.field(i).type for i in range(kind.num_fields)]
    return (pyarrow.types.is_struct(kind) and not inner) or any(map(_has_empty_struct, inner))


def _with_texts(group: bytes, names: list[str]) -> bytes:
    examples = _decode_lines(group)
    for example in examples:
        for name in names:
            if not isinstance(example.get(name), str | None):
                example[name] = msgspec.json.encode(example[name]).decode()
    return msgspec.json.Encoder().encode_lines(examples)
