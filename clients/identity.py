"""Holds a server to the model that it had at the start: a restart can bring another."""

import asyncio
import re
from collections.abc import Sequence

from loomwork.clients.errors import Missing, RequestRejected, ServerDown, Swapped
from loomwork.clients.http import Transport
from loomwork.clients.listing import Card, list_models, not_served

ANY_WEIGHTS = "any"
_LISTING_SECONDS = 60.0  # so that a lost listing does not hold up a request for its whole time-out
# Offline, vLLM reports a hub name as its folder in the cache.
_HUB_CACHE = re.compile(r"models--(?:[^/]+?--)?([^/]+)/snapshots/[^/]+$")


def weights_name(source: str) -> str:
    """What is left of a folder or a hub name wherever the model is moved."""
    source = source.rstrip("/")
    cached = _HUB_CACHE.search(source)
    return cached[1] if cached else source.rpartition("/")[2]


class Identity:
    """`weights` is None where they are not to be compared."""

    def __init__(
        self, transport: Transport, card: Card, listing: Sequence[Card], api_path: str = "/v1"
    ) -> None:
        self._card = card
        self.weights = _weights_of(card, listing)
        self._transport = transport
        self._api_path = api_path
        self._names_in_replies: list[object] = [None, card.id]

    @property
    def is_self_hosted(self) -> bool:
        """Its listing is small and free, and its owner may restart it at any time."""
        card = self._card
        return bool(card.max_model_len or card.parent or card.owned_by == "llamacpp")

    async def verify(self) -> None:
        url, old = self._transport.url, self._card
        try:
            async with asyncio.timeout(_LISTING_SECONDS):
                listing = await list_models(self._transport, self._api_path)
        except TimeoutError:
            raise ServerDown(
                f"{url} gave no list of models within {_LISTING_SECONDS:g} s"
            ) from None
        except (Missing, RequestRejected) as error:  # a gateway with no server behind it
            raise ServerDown(str(error)) from None
        new = next((card for card in listing if card.id == old.id), None)
        if new is None:
            change = str(not_served(url, old.id, listing))
        elif self.weights and (weights := _weights_of(new, listing)) not in (None, self.weights):
            change = f"{url} now serves {old.id} with the weights {weights}, not {self.weights}"
        elif (new.task, new.quantize) != (old.task, old.quantize):
            change = f"{url} now loads {old.id} otherwise"
        elif 0 < (new.max_model_len or 0) < (old.max_model_len or 0):
            change = f"{url} now has a context of {new.max_model_len}, not {old.max_model_len}"
        else:
            return
        raise Swapped(f"a server has changed its model: {change}. Restore it as it was")

    async def check_reply(self, name: object) -> None:
        """Some servers answer to any name. A new one may be an alias, so the listing decides."""
        if name not in self._names_in_replies:
            await self.verify()
            self._names_in_replies[2:] = [name]


def _weights_of(card: Card, listing: Sequence[Card]) -> str | None:
    """An adapter's are its parent's and its own. Servers other than vLLM only repeat the name."""
    parents = [other for other in listing if other.id == card.parent]
    roots = [c.root for c in (*parents, card) if c.root != c.id or c.owned_by == "vllm"]
    return "+".join(weights_name(root) for root in roots if isinstance(root, str)) or None
