"""Keeps kinds of request that must not meet at a server from being in flight together."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field


@dataclass(eq=False)
class _Turn:
    kind: str
    num_members: int = 0
    has_begun: asyncio.Event = field(default_factory=asyncio.Event)


# By server, since each of its models has a client of its own. Only a queue's first turn has begun.
_queues: dict[tuple[asyncio.AbstractEventLoop, str], list[_Turn]] = {}


@asynccontextmanager
async def turn(url: str, kind: str) -> AsyncIterator[None]:
    """Requests of one kind run together. While nothing else is asked for, they never wait."""
    key = asyncio.get_running_loop(), url
    queue = _queues.setdefault(key, [])
    # A turn that has begun takes no more members once another waits, so no kind is starved.
    own = next((each for each in queue[1:] or queue if each.kind == kind), None)
    if own is None:
        queue.append(own := _Turn(kind))
        queue[0].has_begun.set()
    own.num_members += 1
    try:
        await own.has_begun.wait()
        yield
    finally:
        own.num_members -= 1
        if not own.num_members:
            queue.remove(own)
            if queue:
                queue[0].has_begun.set()
            else:
                del _queues[key]
