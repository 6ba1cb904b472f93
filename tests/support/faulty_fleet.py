"""A model for the scheduler alone: a real replica pool, over servers that fail at random."""

import asyncio
from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

from loomwork.clients.abilities import VLLM
from loomwork.clients.errors import BadReply, Overloaded, RequestRejected, ServerDown
from loomwork.clients.pool import Patience, ReplicaPool
from loomwork.clients.replica import Replica, now
from loomwork.clients.requests import Reading, Sample, Sampling, Usage
from loomwork.orchestrator.spending import most_tokens

METRICS = """vllm:num_requests_waiting 0
vllm:cache_config_info{{block_size="4",num_gpu_blocks="{}"}} 1
"""


def reply_to(prompt, kind):
    if isinstance(kind, Sampling):
        size = kind.max_tokens
        return [Sample(str(prompt), [0] * size, [0.0] * size, "length")] * kind.n
    return Reading([hash((prompt, kind))], len(prompt))


class FaultyServer:
    """It charges the most that it may for each reply, and rejects a prompt that says "bad"."""

    model = "m"

    def __init__(self, rng, served):
        self.max_in_flight = rng.choice([None, 1, 4, 20])
        self.transport = SimpleNamespace(url="u", fetch=self._fetch)
        self.usage = Usage()
        self.was_overfilled = False
        self._rng, self._served, self._load = rng, served, 0
        self._num_blocks = rng.choice([None, 2, 50, 10**5])
        self._refusals, self._junk, self._num_hangs = (rng.choice([0, 0, n]) for n in (0.5, 0.1, 2))
        start = rng.uniform(0, 3)
        self._outage = start, start + rng.choice([0, 0, 1, 30])
        self._dislikes = rng.choice(["", "", "odd"])  # as a replica with a bad GPU does

    async def _fetch(self, path):
        return METRICS.format(self._num_blocks).encode() if self._num_blocks else b""

    async def verify(self):
        if self._outage[0] <= now() < self._outage[1]:
            raise ServerDown("down")

    async def answer(self, prompts, kind):
        n, size = (kind.n, kind.max_tokens) if isinstance(kind, Sampling) else (1, 1)
        is_alone = not self._load and len(prompts) == 1
        self._load += n * len(prompts)
        self.was_overfilled |= not is_alone and self._load > (self.max_in_flight or self._load)
        try:
            hangs = self._num_hangs and self._rng.random() < 0.2
            self._num_hangs -= hangs
            await asyncio.sleep(10**6 if hangs else self._rng.random())
        finally:
            self._load -= n * len(prompts)
        await self.verify()
        if self._rng.random() < self._refusals:
            raise Overloaded("busy", self._rng.choice([0, 2]))
        if any("bad" in prompt for prompt in prompts):
            raise RequestRejected("bad")
        if self._rng.random() < self._junk or (self._dislikes and any("odd" in p for p in prompts)):
            raise BadReply("junk")
        self.usage.prompt_tokens += n * sum(map(most_tokens, prompts))
        self.usage.generated_tokens += n * size * len(prompts)
        self._served.update((prompt, kind) for prompt in prompts)
        return [reply_to(prompt, kind) for prompt in prompts]


class FaultyModel:
    def __init__(self, name, rng):
        self.name = name
        self.served = Counter()
        self.servers = [FaultyServer(rng, self.served) for _ in range(rng.randint(1, 4))]
        self.abilities = replace(VLLM, max_batch_prompts=rng.choice([1, 3, 1024]))
        replicas = [Replica(server, server.max_in_flight) for server in self.servers]
        self.pool = ReplicaPool(replicas, Patience(timeout_seconds=20))

    async def read(self, prompts, kind, pin):
        assert len(prompts) <= self.abilities.max_batch_prompts
        return await self.pool.call(lambda s: s.answer(prompts, kind), pin, FaultyServer.verify)

    sample = read
