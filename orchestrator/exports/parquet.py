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
    types, calling = _find_types(lines), _conversations_with_calls(lines)
    mixed = [name for name, kind in types.items() if kind is None or _has_empty_struct(kind)]
    mixed = [name for name in mixed if name not in calling]
    types |= dict.fromkeys(mixed, pyarrow.string())
    read_as = pyarrow.schema(types | dict.fromkeys(calling, pyarrow.list_(pyarrow.string())))
    schema = pyarrow.schema(types | dict.fromkeys(calling, pyarrow.list_(pyarrow.json_())))
    with parquet.ParquetWriter(file, schema, compression="zstd") as writer:
        for group in _groups(lines):
            texts = _with_texts(group, mixed, calling) if mixed or calling else group
            table = _parse(texts, read_as)
            for name in calling:  # one by one, since Arrow cannot cast a column of nested nulls
                place, field = schema.get_field_index(name), schema.field(name)
                table = table.set_column(place, field, table[name].cast(field.type))
            writer.write_table(table)
    return mixed


def _conversations_with_calls(lines: IO[bytes]) -> set[str]:
    """As structs, each call would gain the arguments of all the others."""
    names = {
        name
        for group in _groups(lines)
        if b'"tool_calls"' in group
        for example in _decode_lines(group)
        for name, value in example.items()
        if isinstance(value, list) and any(isinstance(m, dict) and "tool_calls" in m for m in value)
    }
    for group in _groups(lines) if names else ():
        for example in _decode_lines(group):
            names = {name for name in names if isinstance(example.get(name), list | None)}
    return names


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


def _with_texts(group: bytes, names: list[str], lists: set[str]) -> bytes:
    examples = _decode_lines(group)
    for example in examples:
        for name in names:
            if not isinstance(example.get(name), str | None):
                example[name] = msgspec.json.encode(example[name]).decode()
        for name in lists:
            if messages := example.get(name):
                example[name] = [msgspec.json.encode(each).decode() for each in messages]
    return msgspec.json.Encoder().encode_lines(examples)
