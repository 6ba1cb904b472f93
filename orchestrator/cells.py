"""JSON in a row's cell, as tables and Parquet files leave it."""

from typing import Any

import msgspec


def parsed(cell: Any) -> Any:
    """A table can hold JSON only as text. What is not JSON stays as it is."""
    if isinstance(cell, list):  # as `datasets` writes objects that differ in their keys
        return [parsed(each) if isinstance(each, str) else each for each in cell]
    if not isinstance(cell, str):
        return cell
    try:
        return msgspec.json.decode(cell) if cell.strip() else None
    except (ValueError, RecursionError):
        return cell


def json_in(cell: Any) -> Any:
    """Of a schema, tools or arguments. JSON text has no padding, so it is taken as it is."""
    return parsed(_without_padding(cell))


def hint_for(cell: Any) -> str:
    is_repr = isinstance(cell, str) and cell.lstrip("[ ").startswith("{'")
    return ". It is in Python's notation, and not JSON: save it with json.dumps" * is_repr


def _without_padding(value: Any) -> Any:
    """Parquet gives every object the keys of all the others, as nulls."""
    if isinstance(value, dict):
        return {key: _without_padding(each) for key, each in value.items() if each is not None}
    return list(map(_without_padding, value)) if isinstance(value, list) else value
