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
