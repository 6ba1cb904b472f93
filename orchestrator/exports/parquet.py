"""Writes Parquet. Its schema comes first, so the examples wait in a file until all are known."""

from collections.abc import Iterator
from typing import IO, Any

import msgspec
import pyarrow
from pyarrow import parquet

_GROUP_BYTES = 2**22
_FAULTS = (pyarrow.ArrowException, OverflowError, TypeError)


def write_parquet(lines: IO[bytes], file: IO[bytes]) -> list[str]:
    """From JSON Lines. Returns the columns that had no one type, and were written as text."""
    types: dict[str, Any] = {}
    for group in _groups(lines):
        for name in dict.fromkeys(name for example in group for name in example):
            types[name] = _widened(types.get(name, pyarrow.null()), [e.get(name) for e in group])
    mixed = [name for name, kind in types.items() if kind is None or _has_empty_struct(kind)]
    schema = pyarrow.schema(types | dict.fromkeys(mixed, pyarrow.string()))
    with parquet.ParquetWriter(file, schema, compression="zstd") as writer:
        for group in _groups(lines):
            for name in mixed:
                for example in group:
                    example[name] = _as_text(example.get(name))
            writer.write_table(pyarrow.Table.from_pylist(group, schema))
    return mixed


def _groups(lines: IO[bytes]) -> Iterator[list[dict[str, Any]]]:
    lines.seek(0)
    while group := lines.readlines(_GROUP_BYTES):
        yield list(map(msgspec.json.decode, group))


def _widened(kind: Any, values: list[Any]) -> Any:
    """The type that holds these values as well, or None if there is none."""
    if kind is None:
        return None
    try:
        found = pyarrow.array(values).type
        if pyarrow.types.is_floating(found) and any(type(each) is bool for each in values):
            return None  # which would become numbers
        schemas = [pyarrow.schema({"column": each}) for each in (kind, found)]
        return pyarrow.unify_schemas(schemas, promote_options="permissive").field(0).type
    except _FAULTS:
        return None


def _has_empty_struct(kind: Any) -> bool:
    inner = [kind.field(i).type for i in range(kind.num_fields)]
    return (pyarrow.types.is_struct(kind) and not inner) or any(map(_has_empty_struct, inner))


def _as_text(value: Any) -> str | None:
    return value if isinstance(value, str | None) else msgspec.json.encode(value).decode()
