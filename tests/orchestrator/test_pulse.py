import asyncio
import itertools

from loomwork.clients.tasks import background
from loomwork.orchestrator import pulse
from loomwork.orchestrator.progress import Progress


async def test_the_history_stays_short_and_covers_the_whole_run(monkeypatch):
    monkeypatch.setattr(pulse, "_BEAT_SECONDS", 0)
    progress, beats = Progress(), []
    async with background(pulse.Pulse(progress, {}, beats.append).run()):
        while len(beats) < 3000:
            progress.num_nodes = len(beats)
            await asyncio.sleep(0)
    nodes = [counts.nodes for counts in beats[-1]["pace"]]
    assert 128 <= len(nodes) <= 256
    assert (nodes[0], nodes[-1]) == (0, progress.num_nodes)
    assert max(b - a for a, b in itertools.pairwise(nodes)) <= 16
