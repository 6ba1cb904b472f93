"""Templates that fill `{name}` in one pass, so that braces in the values stay text."""

import re
from collections.abc import Mapping

DEFAULT_TEMPLATE = "{prompt}"

_FIELD = re.compile(r"\{([^{}]+)\}")


class Template:
    """`names` must be filled. Other braces, such as `{first name}`, are filled if they can be."""

    def __init__(self, source: str) -> None:
        self.source = source
        self._pieces = _FIELD.split(source)  # text at even places, fields at odd ones
        self.fields = frozenset(self._pieces[1::2])
        self.names = frozenset(field for field in self.fields if field.isidentifier())

    def fill(self, values: Mapping[str, str]) -> str:
        return self.fill_around(None, values)[0]

    def fill_around(self, gap: str | None, values: Mapping[str, str]) -> list[str]:
        """The filled texts before, between and after the places of the field `gap`."""
        texts = [[self._pieces[0]]]
        for field, text in zip(self._pieces[1::2], self._pieces[2::2], strict=True):
            if field == gap:
                texts.append([text])
            else:
                texts[-1] += values.get(field, f"{{{field}}}"), text
        return list(map("".join, texts))
