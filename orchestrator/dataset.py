"""Reads input rows from a JSON Lines file."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from loomwork.clients.errors import JobError

# Python writes NaN for a missing cell. Results are strict JSON, where that is null.
_decode = json.JSONDecoder(parse_constant=lambda _: None).decode


class JsonLines:
    """The rows of a file, read lazily each time that it is iterated. Blank lines are not rows."""

    def __init__(self, path: Path) -> None:
        if not path.is_file():
            problem = "is not a regular file" if path.exists() else "does not exist"
            raise JobError(f"the input {path} {problem}")
        self._path = path

    def __iter__(self) -> Iterator[Any]:
        try:
            with self._path.open(encoding="utf-8-sig") as lines:
                for number, line in enumerate(lines, 1):
                    if not line.isspace():
                        yield self._parse(line, number)
        except OSError as error:
            raise JobError(f"cannot read {self._path}: {error.strerror}") from None
        except UnicodeDecodeError:
            raise JobError(f"{self._path} is not UTF-8 text; save it as UTF-8") from None

    def _parse(self, line: str, number: int) -> Any:
        try:
            row = _decode(line)
            if "\\u" in line:
                json.dumps(row, ensure_ascii=False).encode()
        except json.JSONDecodeError as error:
            problem = f"{error.msg} at column {error.pos + 1}"
        except UnicodeEncodeError:
            problem = "half of a surrogate pair, such as a cut-off emoji"
        except (ValueError, RecursionError) as error:
            problem = str(error)
        else:
            return row
        raise JobError(
            f"{self._path}, line {number}: {problem}. "
            'Each line must be one JSON object, such as {"prompt": "..."}'
        )
