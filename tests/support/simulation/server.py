"""A simulated vLLM: continuous batching with chunked prefill, over a block cache."""

import asyncio
from collections import defaultdict, deque
from dataclasses import dataclass

import aiohttp
import msgspec

from tests.support.simulation.blocks import BLOCK_TOKENS, BlockCache

MAX_SEQUENCES = 128
MAX_STEP_TOKENS = 2048
# The fixed time of a step, as the number of tokens that take as long.
STEP_OVERHEAD_TOKENS = 50
_NETWORK_SECONDS = 0.002


@dataclass(eq=False)
class _Reply:
    done: asyncio.Future
    num_missing: int


class SimulatedServer:
    def __init__(self, model, tokens_per_second=8000, cache_tokens=10**6, has_metrics=True):
        self.cache = BlockCache(cache_tokens)
        self.state = "up"  # or "dead", "stuck", "refusing", "gone" or "faulty"
        self.max_queued = None  # sequences, beyond which it answers 503
        self.retry_after = None
        self.num_generated = self.num_refused = self.peak_sequences = 0
        self.busy_seconds = 0.0
        self.arrivals = []  # the time of each completion request
        self._model = model
        self._token_seconds = 1 / tokens_per_second
        self._has_metrics = has_metrics
        self._waiting = deque()
        self._num_running = 0
        self._has_work = asyncio.Event()

    async def answer(self, path, body):
        """The status, content and headers."""
        await asyncio.sleep(_NETWORK_SECONDS)
        self._check_alive()
        if self.state == "gone":
            return 404, b"no such service", {}
        if self.state == "faulty" and body and body.get("max_tokens", 1) > 1:
            return 500, b"out of memory", {}
        if path == "/metrics" and self._has_metrics:
            return 200, self._metrics().encode(), {}
        if path != "/v1/completions":
            reply = self._model.answer_at_once(path, body)
            return 200 if reply else 404, msgspec.json.encode(reply), {}
        self.arrivals.append(asyncio.get_running_loop().time())
        reply, sequences = self._model.complete(body)
        num_sequences = self._num_running + len(self._waiting) + len(sequences)
        if self.state == "refusing" or num_sequences > (self.max_queued or num_sequences):
            self.num_refused += 1
            return 503, b"busy", {"retry-after": str(self.retry_after)} if self.retry_after else {}
        self.peak_sequences = max(self.peak_sequences, num_sequences)
        whole = _Reply(asyncio.get_running_loop().create_future(), len(sequences))
        self._waiting += ((whole, *sequence) for sequence in sequences)
        self._has_work.set()
        await whole.done
        self._check_alive()
        return 200, msgspec.json.encode(reply), {}

    async def run(self):
        prefilling, ending_at, step = deque(), defaultdict(list), 0
        while True:
            if not (self._waiting or self._num_running):
                self._has_work.clear()
                await self._has_work.wait()
            if self.state == "stuck":
                await asyncio.sleep(1)
                continue
            step += 1
            num_decoding = self._num_running - len(prefilling)
            room = MAX_STEP_TOKENS - num_decoding
            while room and (prefilling or self._start_next(prefilling)):
                num_left, sequence = prefilling.popleft()
                if num_left > room:
                    prefilling.appendleft((num_left - room, sequence))
                else:
                    ending_at[step + len(sequence[2]) - 1].append(sequence)
                    num_decoding += 1
                room -= min(room, num_left)
            num_tokens = STEP_OVERHEAD_TOKENS + MAX_STEP_TOKENS - room
            await asyncio.sleep(num_tokens * self._token_seconds)
            self.busy_seconds += num_tokens * self._token_seconds
            self.num_generated += num_decoding
            for whole, *sequence in ending_at.pop(step, ()):
                self.cache.give_back(*sequence)
                self._num_running -= 1
                whole.num_missing -= 1
                if not (whole.num_missing or whole.done.cancelled()):
                    whole.done.set_result(None)

    def _start_next(self, prefilling):
        while self._waiting and self._waiting[0][0].done.cancelled():
            self._waiting.popleft()
        if not self._waiting or self._num_running == MAX_SEQUENCES:
            return False
        if taken := self.cache.take(*self._waiting[0][1:]):
            prefilling.append((taken[0], (*self._waiting.popleft(), taken[1])))
            self._num_running += 1
        return bool(taken)

    def _check_alive(self):
        if self.state == "dead":
            raise aiohttp.ServerDisconnectedError

    def _metrics(self):
        cache = f'block_size="{BLOCK_TOKENS}",num_gpu_blocks="{self.cache.num_blocks}"'
        return (
            f"vllm:num_requests_running {self._num_running}\n"
            f"vllm:num_requests_waiting {len(self._waiting)}\n"
            f"vllm:generation_tokens_total {self.num_generated}\n"
            f"vllm:cache_config_info{{{cache}}} 1\n"
        )
