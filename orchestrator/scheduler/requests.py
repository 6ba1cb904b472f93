"""A request on its way to a model, and the merging of identical readings."""

import asyncio
from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from loomwork.clients.requests import Prompt, Query, Reading, Sampling
from loomwork.orchestrator.hashing import digest

_MAX_REMEMBERED_READINGS = 2**16

type Kind = Sampling | Query


class Answer:
    """The replies to one call's prompts, in order, or the first error among them.

    After an error or a cancellation, the other prompts may still be at a server, which charges for
    them. So `on_settled` waits for every one.
    """

    __slots__ = ("_num_missing", "_on_settled", "_replies", "future")

    def __init__(self, num_prompts: int, on_settled: Callable[[], None] | None) -> None:
        self.future: asyncio.Future[list[Any]] = asyncio.get_running_loop().create_future()
        self._replies: list[Any] = [None] * num_prompts
        self._num_missing = num_prompts
        self._on_settled = on_settled
        if not num_prompts:
            self._settle()

    def fill(self, place: int, outcome: object) -> None:
        if isinstance(outcome, Exception) and not self.future.done():
            self.future.set_exception(outcome)
        self._replies[place] = outcome
        self._num_missing -= 1
        if not self._num_missing:
            self._settle()

    def _settle(self) -> None:
        if not self.future.done():
            self.future.set_result(self._replies)
        if self._on_settled:
            self._on_settled()


@dataclass(eq=False, slots=True)
class Request:
    prompt: Prompt
    kind: Kind
    num_sequences: int
    key: bytes | None  # sampled requests are never merged, and have none
    waiters: list[tuple[Answer, int]]
    num_timeouts: int = 0
    num_blames: int = 0  # of it alone, since it last moved off a replica

    @property
    def is_wanted(self) -> bool:
        return not (self.waiters[0][0].future.done() and self._all_have_left())

    def is_like(self, other: "Request") -> bool:
        """A quick test, which may say no to two that could share a batch."""
        return self.kind is other.kind and type(self.prompt) is type(other.prompt)

    def _all_have_left(self) -> bool:
        return all(answer.future.done() for answer, _ in self.waiters)


class Merger:
    """One model's readings: those that are on their way, and the latest that were answered."""

    def __init__(self) -> None:
        self._unread: dict[bytes, Request] = {}
        self._readings: OrderedDict[bytes, Reading] = OrderedDict()

    def requests_for(self, prompts: Sequence[Prompt], kind: Kind, answer: Answer) -> list[Request]:
        """What must still be sent for `answer` to be filled."""
        if isinstance(kind, Sampling):
            return [Request(p, kind, kind.n, None, [(answer, i)]) for i, p in enumerate(prompts)]
        requests, kind_key = [], digest(kind)
        for place, prompt in enumerate(prompts):
            key = kind_key + digest(prompt)
            if key in self._readings:
                answer.fill(place, self._readings[key])
            elif key in self._unread:
                self._unread[key].waiters.append((answer, place))
            else:
                request = self._unread[key] = Request(prompt, kind, 1, key, [(answer, place)])
                requests.append(request)
        return requests

    def settle(self, request: Request, outcome: object) -> None:
        """The outcome is a reply, an error, or None for a request that nobody wants."""
        if request.key:
            del self._unread[request.key]
            # Lists of top tokens are large, and seldom asked for twice.
            if isinstance(outcome, Reading) and not outcome.token_ids:
                self._readings[request.key] = outcome
                if len(self._readings) > _MAX_REMEMBERED_READINGS:
                    self._readings.popitem(last=False)
        for answer, place in request.waiters:
            answer.fill(place, outcome)
