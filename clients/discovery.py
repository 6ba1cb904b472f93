"""Finds which dialect one server speaks, and what it says of a model."""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import cast, get_args

from loomwork.clients.abilities import Dialect
from loomwork.clients.client import Speaker
from loomwork.clients.errors import (
    BadReply,
    JobError,
    Missing,
    Refused,
    RequestRejected,
    ServerError,
    Unreachable,
)
from loomwork.clients.http import Transport
from loomwork.clients.identity import Identity
from loomwork.clients.listing import Card, list_models, not_served
from loomwork.clients.llama_cpp import LlamaCppClient, Props
from loomwork.clients.log import log
from loomwork.clients.openai_endpoint import Endpoint
from loomwork.clients.openai_probe import probe
from loomwork.clients.openai_style import OpenAiClient
from loomwork.clients.requests import Usage
from loomwork.clients.startup import LACKS, Prober
from loomwork.clients.vllm import VllmClient
from loomwork.clients.wire import Quantize, Task

_LISTING_TIMEOUT_SECONDS = 10.0
_AWAY = (BadReply, Missing)  # as a gateway answers that has lost its server
_ROUTES = {False: "/completions", True: "/chat/completions"}


@dataclass(frozen=True)
class Served:
    client: Speaker
    identity: Identity
    context_tokens: int | None
    max_in_flight: int | None = None
    task: Task = "causal"
    quantize: Quantize | None = None


async def discover(
    transport: Transport, name: str | None, dialect: Dialect | None, prober: Prober
) -> Served:
    """With no name, the server must list only one model."""
    faults = []
    for api_path in transport.api_paths:
        try:
            return await _Discovery(transport, api_path, prober).find(name, dialect)
        except LACKS as error:
            faults.append(error)
    is_away = isinstance(faults[0], _AWAY)
    raise (Unreachable if is_away else JobError)(f"cannot use the server: {faults[0]}")


class _Discovery:
    def __init__(self, transport: Transport, api_path: str, prober: Prober) -> None:
        self._transport = transport
        self._api_path = api_path
        self._prober = prober
        self._listing: list[Card] = []

    async def find(self, name: str | None, dialect: Dialect | None) -> Served:
        try:
            self._listing = await self._ask(lambda: list_models(self._transport, self._api_path))
        except LACKS as error:
            if dialect in ("vllm", "llama.cpp") or isinstance(error, ServerError):
                raise
            if name is None:
                raise Refused(f"{error}. If it lists no models, name one with --model") from None
        card = self._card(name)
        if dialect == "vllm":
            return await self._vllm(card)
        if dialect == "llama.cpp":
            return await self._llama_cpp(card)
        # A listing only hints: SGLang's looks like vLLM's, and a gateway may hide other routes.
        try:
            if not dialect and card.owned_by == "llamacpp":
                return await self._llama_cpp(card)
            if not dialect and self._own_length(card):
                return await self._vllm(card)
        except ServerError:
            raise  # a passing fault must not settle a whole run for less
        except LACKS as error:
            log.info("using only the OpenAI routes of a server", reason=str(error))
        return await self._openai(card, dialect)

    def _card(self, name: str | None) -> Card:
        cards = {card.id: card for card in self._listing}
        if name is None and len(cards) == 1:
            [name] = cards
        if name in cards:
            return cards[name]
        # A service has aliases that it does not list. A server of one model may ignore the name.
        if name is None or len(cards) == 1 or self._lists_all_it_serves():
            raise not_served(self._transport.url, name, self._listing)
        return Card(name)

    def _lists_all_it_serves(self) -> bool:
        return bool(self._listing) and all(map(self._own_length, self._listing))

    def _own_length(self, card: Card) -> int | None:
        """vLLM gives no length for a LoRA adapter, which has that of its parent."""
        parents = [other for other in self._listing if other.id == card.parent]
        return next((c.max_model_len for c in (card, *parents) if c.max_model_len), None)

    async def _vllm(self, card: Card) -> Served:
        identity = self._identity(card)
        client = VllmClient(self._transport, card.id, identity)
        token_ids = await self._ask(lambda: client.tokenize("Hello", False))
        await self._ask(lambda: client.detokenize(token_ids))
        task = cast(Task, card.task) if card.task in get_args(Task) else "causal"
        length = self._own_length(card)
        return Served(client, identity, length, card.max_in_flight, task, card.quantize)

    async def _llama_cpp(self, card: Card) -> Served:
        props = await self._ask(lambda: self._transport.call("/props", None, Props))
        identity = self._identity(card)
        client = LlamaCppClient(self._transport, card.id, identity, props)
        return Served(client, identity, props.default_generation_settings.n_ctx, props.total_slots)

    async def _openai(self, card: Card, dialect: Dialect | None) -> Served:
        usage, endpoints = Usage(), []
        by_reason: dict[str, Exception] = {}  # both routes often fail alike
        for is_chat in {"completions": [False], "chat": [True]}.get(dialect or "", [True, False]):
            path = self._api_path + _ROUTES[is_chat]
            endpoint = Endpoint(self._transport, card.id, usage, path, is_chat)
            try:
                await probe(endpoint, self._prober, is_trusted=dialect is not None)
                endpoints.append(endpoint)
            except ServerError as error:
                raise ServerError(f"{error}. If it lacks that route, set `dialect`") from None
            except LACKS as error:
                by_reason.setdefault(str(error).replace(path, ""), error)
        if endpoints:
            identity = self._identity(card, endpoints[0].replies_as)
            client = OpenAiClient(endpoints, identity)
            return Served(client, identity, card.context_tokens or self._own_length(card))
        faults = list(map(str, by_reason.values()))
        if self._listing and card not in self._listing:
            faults.append(str(not_served(self._transport.url, card.id, self._listing)))
        is_away = all(isinstance(each, _AWAY) for each in by_reason.values())
        raise (Missing if is_away else Refused)("; ".join(faults))

    def _identity(self, card: Card, replies_as: object = None) -> Identity:
        return Identity(self._transport, card, self._listing, self._api_path, replies_as)

    async def _ask[T](self, send: Callable[[], Awaitable[T]]) -> T:
        """For what needs no generation, and so is quick."""
        seconds = min(self._prober.timeout_seconds, _LISTING_TIMEOUT_SECONDS)
        prober = replace(self._prober, timeout_seconds=seconds)
        with suppress(Missing, RequestRejected):  # one stray refusal must not choose the dialect
            return await prober.ask(send)
        return await prober.ask(send)
