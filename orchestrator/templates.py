"""Templates that fill `{name}` in one pass, so that braces in the values stay text."""

import re
from collections.abc import Mapping

_FIELD = re.compile(r"\{([^{}]+)\}")


class Template:
    """`names` must be filled. Other braces, such as `{first name}`, are filled if they can be."""

    def __init__(self, source: str) -> None:
        self.source = source
        self._pieces = _FIELD.split(source)  # text at even places, fields at odd ones
        self.fields = frozenset(self._pieces[1::2])
        self.names = frozenset(field for field in self.fields if field.isidentifier())

    def fill(self, values: Mapping[str, str]) -> str:
        pieces = self._pieces.copy()
        for i in range(1, len(pieces), 2):
            pieces[i] = values.get(pieces[i], f"{{{pieces[i]}}}")
        return "".join(pieces)
