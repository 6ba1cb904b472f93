"""Finds what an OpenAI-style route takes, with a few small requests.

Services differ in whether they refuse or ignore a field that they lack, so an answer alone proves
nothing. `n` and log-probabilities must show in the reply. An extension counts only if the server
also refuses nonsense for it, which shows that it reads the field.
"""

from typing import Any

from loomwork.clients.errors import RequestRejected
from loomwork.clients.openai_endpoint import Endpoint
from loomwork.clients.openai_wire import Reply
from loomwork.clients.requests import trivial_request
from loomwork.clients.startup import LACKS, Prober

_STANDARD = {"temperature": 1.0, "top_p": 1.0, "stop": ["qzx"]}
_EXTENSIONS = {"top_k": 50, "min_tokens": 0, "repetition_penalty": 1.0}
_TOP_TOKEN_CAPS = (20, 5)  # OpenAI's for a chat and for a completion


async def probe(endpoint: Endpoint, prober: Prober) -> None:
    """Fill in `endpoint`. If the route does not work at all, the server's refusal is raised."""
    prompt, num_tokens = trivial_request(endpoint.is_chat)

    async def ask(fields: dict[str, Any], max_tokens: int = num_tokens) -> Reply:
        return await prober.ask(lambda: endpoint.complete(prompt, max_tokens, fields))

    async def attempt(fields: dict[str, Any], max_tokens: int = num_tokens) -> Reply | None:
        try:
            return await ask(fields, max_tokens)
        except LACKS:
            return None

    async def taken(fields: dict[str, Any]) -> set[str]:
        """As many as go together."""
        if await attempt(fields):
            return set(fields)
        kept: dict[str, Any] = {}
        for name, value in fields.items():
            kept |= {name: value} if await attempt(kept | {name: value}) else {}
        return set(kept)

    try:
        await ask({})
    except RequestRejected as error:
        if "max_completion_tokens" not in str(error):
            raise
        endpoint.length_field = "max_completion_tokens"
        await ask({})
    endpoint.fields = await taken(_STANDARD)
    for name in sorted(await taken(_EXTENSIONS)):
        if not await attempt({name: "nonsense"}):
            endpoint.fields.add(name)
    endpoint.lifts_top_k = "top_k" in endpoint.fields and bool(await attempt({"top_k": -1}))
    if (reply := await attempt({"n": 2})) and len(reply.choices) == 2:
        endpoint.fields.add("n")
    for cap in _TOP_TOKEN_CAPS:
        if reply := await attempt(endpoint.logprob_fields(cap), max_tokens=1):
            endpoint.num_top_tokens = cap if len(reply.choices[0].first_top_logprobs) > 1 else 0
            break
