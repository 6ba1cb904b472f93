"""Settings that are JSON: written in the job, kept in a file, or found in a column of each row."""

import os
import re
from pathlib import Path
from typing import Any

import msgspec

_COLUMN = re.compile(r'\{([^{}":]+)\}')


def column_named(value: object) -> str | None:
    return found[1] if isinstance(value, str) and (found := _COLUMN.fullmatch(value)) else None


def is_file_name(value: object) -> bool:
    return isinstance(value, str) and value.lstrip()[:1] not in ("", "{", "[")


def read_json(value: Any) -> Any:
    """A column's name stays. A file is read once, so that a stored job needs none."""
    if not isinstance(value, str) or column_named(value):
        return value
    try:
        if is_file_name(value):
            file = Path(os.path.expanduser(value))  # noqa: PTH111  (this one never raises)
            return msgspec.json.decode(file.read_text(encoding="utf-8-sig"))
        return msgspec.json.decode(value)
    except OSError as error:
        hint = f'a column is written "{{{value}}}"'
        raise ValueError(f"cannot read the file {value}: {error.strerror} ({hint})") from None
    except UnicodeDecodeError:
        raise ValueError(f"{value} is not UTF-8 text; save it as UTF-8") from None
    except (msgspec.DecodeError, RecursionError) as error:
        raise ValueError(f"{value if is_file_name(value) else 'it'} is not JSON: {error}") from None


def parsed(cell: Any) -> Any:
    """A table can hold JSON only as text. What is not JSON stays as it is."""
    if not isinstance(cell, str):
        return cell
    try:
        return msgspec.json.decode(cell) if cell.strip() else None
    except (ValueError, RecursionError):
        return cell


def without_padding(value: Any) -> Any:
    """Parquet gives every object the keys of all the others, as nulls. No schema needs one."""
    if isinstance(value, dict):
        return {key: without_padding(each) for key, each in value.items() if each is not None}
    return list(map(without_padding, value)) if isinstance(value, list) else value


def json_in(cell: Any) -> Any:
    """Of a schema or a list of tools. JSON text has no padding, so it is taken as it is."""
    return parsed(cell) if isinstance(cell, str) else without_padding(cell)
