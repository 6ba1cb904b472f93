"""One named model on one or more servers: all that the orchestrator sees of a server."""

from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from typing import cast

from msgspec.structs import replace

from loomwork.clients.abilities import VLLM, Abilities
from loomwork.clients.chat_template import ChatTemplate
from loomwork.clients.client import Client, Speaker, Tokenizing
from loomwork.clients.errors import BadReply, JobError, RequestRejected
from loomwork.clients.pool import Pin, ReplicaPool
from loomwork.clients.replica import Replica
from loomwork.clients.requests import (
    ClassLogits,
    Dialogue,
    Likelihood,
    Prompt,
    Query,
    Reading,
    Readout,
    Sample,
    Sampling,
    trivial_request,
)
from loomwork.clients.startup import START_ATTEMPTS, pause
from loomwork.clients.tasks import gather
from loomwork.clients.token_logits import TokenLogits
from loomwork.clients.tokenizer import RemoteTokenizer
from loomwork.clients.vllm import VllmClient
from loomwork.clients.vllm_classes import read_class_logits
from loomwork.clients.vllm_likelihood import read_likelihoods
from loomwork.clients.vllm_pooling import read_token_logits
from loomwork.clients.vllm_top import read_top_tokens
from loomwork.clients.wire import Choice, Quantize, Task

UNKNOWN_CONTEXT = 2**31  # so that only the server finds a prompt too long

type _Send = Callable[[Client], Awaitable[object]]


class Model:
    def __init__(
        self,
        name: str,
        pool: ReplicaPool[Speaker],
        context_tokens: int,
        task: Task = "causal",
        quantize: Quantize | None = None,
        abilities: Abilities = VLLM,
        weights: str | None = None,
    ) -> None:
        self.weights = weights
        self.task = task
        self.quantize = quantize
        self.name = name
        self.context_tokens = context_tokens
        self.abilities = abilities
        self.tokenizer: RemoteTokenizer | None = None
        self.template: ChatTemplate | None = None
        if abilities.has_tokenizer:
            self.tokenizer = RemoteTokenizer(cast("ReplicaPool[Tokenizing]", pool))
            self.template = ChatTemplate(self.tokenizer)
        self.pool = pool

    async def sample(
        self, prompts: Sequence[Prompt], sampling: Sampling, pin: Pin | None = None
    ) -> list[list[Sample]]:
        return await self.pool.call(
            lambda client: client.sample(prompts, sampling), pin, _canary(sampling, prompts[0])
        )

    async def read(
        self, prompts: Sequence[Prompt], query: Query, pin: Pin | None = None
    ) -> list[Reading]:
        return await self.pool.call(
            lambda client: _read(client, prompts, query), pin, _canary(query, prompts[0])
        )

    def stream(self, prompt: Prompt, sampling: Sampling) -> AsyncGenerator[Choice]:
        """Never retried, since its pieces have been seen."""
        return next(each for each in self.pool.replicas if each.is_up).client.stream(
            prompt, sampling
        )

    def each_replica(self) -> list["Model"]:
        """The model as each server that is up has it, for checks at the start."""
        clients = (each.client for each in self.pool.replicas if each.is_up)
        pools = (ReplicaPool([Replica(client)], self.pool.patience) for client in clients)
        facts = self.context_tokens, self.task, self.quantize, self.abilities
        return [Model(self.name, pool, *facts) for pool in pools]

    async def check(self, kind: Sampling | Query, chat: bool = False) -> None:
        """Refuse the job now if a replica cannot serve such requests, before every row fails."""
        like, _ = trivial_request(chat and not self.tokenizer)

        async def check_replica(pool: ReplicaPool[Speaker]) -> None:
            for attempts_left in reversed(range(START_ATTEMPTS)):
                fault = await pool.call(lambda client: _fault_of(_canary(kind, like), client))
                if fault is None:
                    return
                if not attempts_left:
                    raise JobError(f"a server for {self.name} cannot do this job: {fault}")
                if isinstance(fault, BadReply):  # refusals are expected, in a search for a limit
                    await pause()

        await gather(check_replica(each.pool) for each in self.each_replica())


def _read(client: Client, prompts: Sequence[Prompt], query: Query) -> Awaitable[list[Reading]]:
    if isinstance(query, Readout):
        return client.read(prompts, query)
    assert isinstance(client, VllmClient)  # a job that needs this is refused on other dialects
    if isinstance(query, ClassLogits):
        return read_class_logits(client, prompts, query)
    if isinstance(query, TokenLogits):
        return read_token_logits(client, prompts, query)
    if isinstance(query, Likelihood):
        return read_likelihoods(client, prompts, query)
    return read_top_tokens(client, prompts, query)


def _canary(kind: Sampling | Query, like: Prompt) -> _Send:
    """The smallest request of a kind, by the route that `like` takes. A schema is a row's own."""

    async def send(client: Client) -> object:
        prompt, max_tokens = trivial_request(isinstance(like, Dialogue))
        if not isinstance(kind, Sampling):
            return await _read(client, [prompt], kind)
        return await client.sample(
            [prompt], replace(kind, n=1, max_tokens=max_tokens, min_tokens=0, schema="")
        )

    return send


async def _fault_of(send: _Send, client: Client) -> BadReply | RequestRejected | None:
    try:
        await send(client)
    except (BadReply, RequestRejected) as error:
        await client.verify()  # if that fails too, it is an outage, which the pool waits out
        return error
    return None
