"""One row's replies, so that a search which runs again from the top gets them back free."""

from collections.abc import Awaitable, Callable
from typing import NamedTuple

import msgspec


class Entry(NamedTuple):
    request_hash: bytes
    reply: bytes


class Diverged(Exception):
    """The search asked something other than what the journal has in that place."""


class Journal:
    """Entries are keyed by their place in the search, never by arrival or batch."""

    def __init__(self, entries: dict[bytes, Entry], record: Callable[[bytes, Entry], None]) -> None:
        self._entries = entries
        self._record = record

    async def reply[T](
        self, place: bytes, request_hash: bytes, kind: type[T], ask: Callable[[], Awaitable[T]]
    ) -> T:
        if entry := self._entries.pop(place, None):
            if entry.request_hash != request_hash:
                raise Diverged
            return msgspec.msgpack.decode(entry.reply, type=kind)
        reply = await ask()
        self._record(place, Entry(request_hash, msgspec.msgpack.encode(reply)))
        return reply
