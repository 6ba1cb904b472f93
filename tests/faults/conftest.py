from functools import partial

import pytest

from loomwork.clients import http, startup
from loomwork.clients.pool import Patience
from tests.support.faulty_proxy import FaultyProxy


@pytest.fixture
def hurry(monkeypatch):
    """Scales the delays between retries down. Call it to change more of the patience."""

    def set_patience(**more):
        quick = partial(Patience, first_delay_seconds=0.0005, max_delay_seconds=0.004, **more)
        monkeypatch.setattr("loomwork.orchestrator.access.Patience", quick)

    set_patience()
    # This follows from the delays, but a busy machine must not look like a stuck server.
    monkeypatch.setattr(Patience, "quiet_seconds", 2.0)
    monkeypatch.setattr(startup, "_DELAY_SECONDS", 0.001)
    monkeypatch.setattr(startup, "_MAX_DELAY_SECONDS", 0.002)
    monkeypatch.setattr(http, "MAX_REPLY_BYTES", 2**21)
    return set_patience


@pytest.fixture
async def proxy(toy, hurry):
    """The toy's jobs go through it."""
    async with FaultyProxy(toy.url).running() as proxy:
        toy.url = proxy.url
        yield proxy
