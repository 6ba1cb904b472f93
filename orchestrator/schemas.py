"""The JSON schema that a row's answers must follow."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import jsonschema_rs
import msgspec

from loomwork.clients.errors import RowError
from loomwork.orchestrator.cells import hint_for, json_in
from loomwork.orchestrator.settings.json_source import column_named

_MAX_REMEMBERED = 1024
_MAX_REASON_CHARS = 200


class Schema:
    def __init__(self, text: str) -> None:
        """Raises ValueError. A `$ref` is never fetched, since a row may have written it."""
        self.text = text
        try:
            self._validator = jsonschema_rs.validator_for(
                msgspec.json.decode(text), validate_formats=True, offline=True
            )
        except (ValueError, jsonschema_rs.ReferencingError) as error:
            raise ValueError(f"is not a valid JSON schema: {_reason(error)}") from None

    def fault_in(self, answer: str) -> str | None:
        try:
            self._validator.validate(msgspec.json.decode(answer))
        except (ValueError, RecursionError) as error:
            return _reason(error)
        return None


_compiled = lru_cache(_MAX_REMEMBERED)(Schema)


def to_schema(value: Any) -> Schema:
    if not isinstance(value, dict):
        raise ValueError('must be a JSON schema, an object such as {"type": "object", ...}')
    return _compiled(msgspec.json.encode(value).decode())


def schema_for(setting: object, row: Mapping[str, Any]) -> Schema | None:
    if setting is None:
        return None
    if not (column := column_named(setting)):
        return to_schema(setting)
    try:
        return to_schema(json_in(row.get(column)))
    except ValueError as error:
        raise RowError(f"the column {column!r} {error}{hint_for(row.get(column))}") from None


def _reason(error: Exception) -> str:
    return str(error).partition("\n")[0][:_MAX_REASON_CHARS]
