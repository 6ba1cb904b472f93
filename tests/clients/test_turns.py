import asyncio

from loomwork.clients import turns


class Visits:
    def __init__(self):
        self.inside, self.tasks = set(), {}

    async def begin(self, *names, url="a"):
        """A name's first letter is its kind."""
        for name in names:
            self.tasks[name] = asyncio.create_task(self._visit(name, url))
        return await self._settled()

    async def cancel(self, *names):
        for name in names:
            self.tasks[name].cancel()
        return await self._settled()

    async def _visit(self, name, url):
        async with turns.turn(url, name[0]):
            self.inside.add(name)
            try:
                await asyncio.Event().wait()
            finally:
                self.inside.remove(name)

    async def _settled(self):
        for _ in range(5):
            await asyncio.sleep(0)
        return self.inside


async def test_kinds_alternate_and_a_latecomer_does_not_prolong_a_turn():
    visits = Visits()
    assert await visits.begin("j1", "j2", "t1", "j3", "t2", "j4") == {"j1", "j2"}
    assert await visits.cancel("j1") == {"j2"}
    assert await visits.cancel("j2") == {"t1", "t2"}
    assert await visits.begin("t3") == {"t1", "t2"}
    assert await visits.cancel("t1", "t2") == {"j3", "j4"}
    assert await visits.cancel("j3", "j4") == {"t3"}
    await visits.cancel("t3")
    assert not turns._queues


async def test_a_cancelled_waiter_blocks_nobody_and_servers_are_apart():
    visits = Visits()
    assert await visits.begin("j1", "t1", "j2") == {"j1"}
    assert await visits.begin("t9", url="b") == {"j1", "t9"}
    assert await visits.cancel("t9", "j1", "t1") == {"j2"}  # t1 goes just as its turn comes
    await visits.cancel("j2")
    assert not turns._queues
