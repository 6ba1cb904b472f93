"""A server's list of models, in the shapes that servers give it."""

import difflib
from collections.abc import Sequence

from msgspec import Struct

from loomwork.clients.errors import BadReply, NotServed
from loomwork.clients.http import Transport
from loomwork.clients.wire import Quantize

_MAX_NAMES_SHOWN = 8


class Card(Struct):
    """Beyond `id`, services give one name to values of different types, so nothing is required."""

    id: str
    owned_by: object = None
    parent: object = None
    root: object = None  # vLLM: the folder or hub name that it loaded
    max_model_len: int | None = None
    context_length: object = None
    context_window: object = None
    # The local process's extensions, as in `wire.ModelCard`.
    max_in_flight: int | None = None
    task: object = "causal"
    quantize: Quantize | None = None

    @property
    def context_tokens(self) -> int | None:
        lengths = (self.max_model_len, self.context_length, self.context_window)
        return next((n for n in lengths if isinstance(n, int) and n > 0), None)


class _Listing(Struct):
    data: list[Card]


async def list_models(transport: Transport, api_path: str = "/v1") -> list[Card]:
    listing: _Listing | list[Card] = await transport.call(
        f"{api_path}/models",
        None,
        _Listing | list[Card],  # type: ignore[arg-type]
    )
    if not (cards := listing if isinstance(listing, list) else listing.data):
        raise BadReply(f"{transport.url} sent an empty list of models")
    return cards


def not_served(url: str, name: str | None, listing: Sequence[Card]) -> NotServed:
    names = [card.id for card in listing]
    if (num_more := len(names) - _MAX_NAMES_SHOWN) > 0:
        nearest = difflib.get_close_matches(name or "", names, _MAX_NAMES_SHOWN, cutoff=0)
        names = [*nearest, f"and {num_more} more"]
    wanted = "name one with --model" if name is None else f"not {name}"
    return NotServed(f"{url} serves {', '.join(names) or 'nothing'}: {wanted}")
