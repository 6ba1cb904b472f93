"""Holds a server to the model that it had at the start: a restart can bring another."""

import asyncio
import re
from collections.abc import Sequence

from loomwork.clients.errors import BadReply, Missing, RequestRejected, ServerDown, Swapped
from loomwork.clients.http import Transport
from loomwork.clients.listing import Card, list_models, not_served

ANY_WEIGHTS = "any"
IF_THE_SAME = (
    f'If they are the same model, set weights = "{ANY_WEIGHTS}" beside its servers, as by '
    "--set generator.weights=any"
)
_MAX_NAMES = 64
_LISTING_SECONDS = 60.0  # so that a lost listing does not hold up a request for its whole time-out
# Offline, vLLM reports a hub name as its folder in the cache.
_HUB_CACHE = re.compile(r"models--(?:[^/]+?--)?([^/]+)/snapshots/[^/]+$")


def weights_name(source: str) -> str:
    """What is left of a folder or a hub name wherever the model is moved."""
    source = source.rstrip("/")
    cached = _HUB_CACHE.search(source)
    return cached[1] if cached else source.rpartition("/")[2]


class Identity:
    """A service that reports no weights may name them in its replies, as `replies_as`."""

    def __init__(
        self,
        transport: Transport,
        card: Card,
        listing: Sequence[Card],
        api_path: str = "/v1",
        replies_as: object = None,
    ) -> None:
        self._card = card
        self.is_listed = card in listing
        self.weights = _weights_of(card, listing)  # or those that the run holds it to
        if not self.is_self_hosted and isinstance(replies_as, str) and replies_as != card.id:
            self.weights = self.weights or weights_name(replies_as)
        self.min_context_tokens = card.max_model_len or 0
        self._transport = transport
        self._api_path = api_path
        self._names_in_replies = {card.id, ""}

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
        except BadReply:
            if self.is_self_hosted:
                raise
            return  # a service's list may be down while it works, and its replies are checked
        new = next((card for card in listing if card.id == old.id), None)
        if new is None:
            lack = str(not_served(url, old.id, listing))
            # A router lists only what is up, and an adapter may be loaded after its parent.
            if not (self.is_self_hosted and listing) or old.parent:
                raise ServerDown(lack)
            raise _swapped(lack)
        self._check_weights(_weights_of(new, listing))
        if (new.task, new.quantize) != (old.task, old.quantize):
            raise _swapped(f"{url} now loads {old.id} otherwise")
        if 0 < (new.max_model_len or 0) < self.min_context_tokens:
            least = self.min_context_tokens
            raise _swapped(f"{url} now has a context of {new.max_model_len}, not {least}")

    async def check_reply(self, name: object) -> None:
        """Some servers answer to any name, and a gateway may fall back on another model."""
        if not isinstance(name, str) or name in self._names_in_replies:
            return
        if self.is_self_hosted:  # it may be an alias, so the listing decides
            await self.verify()
        else:
            self._check_weights(weights_name(name), unless_known=self._card.id)
        if len(self._names_in_replies) < _MAX_NAMES:
            self._names_in_replies.add(name)

    def _check_weights(self, found: str | None, unless_known: str | None = None) -> None:
        expected = self.weights or unless_known
        if found and expected not in (None, ANY_WEIGHTS, found):
            change = f"now serves {self._card.id} with the weights {found}, not {expected}"
            raise Swapped(f"{self._transport.url} {change}. Restore it. {IF_THE_SAME}")


def _swapped(change: str) -> Swapped:
    return Swapped(f"a server has changed its model: {change}. Restore it as it was")


def _weights_of(card: Card, listing: Sequence[Card]) -> str | None:
    """An adapter's are its parent's and its own. Servers other than vLLM only repeat the name."""
    parents = [other for other in listing if other.id == card.parent]
    roots = [c.root for c in (*parents, card) if c.root != c.id or c.owned_by == "vllm"]
    return "+".join(weights_name(root) for root in roots if isinstance(root, str)) or None
