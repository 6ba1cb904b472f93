"""Finds what an OpenAI-style route takes, with a few small requests.

Services differ in whether they refuse or ignore a field that they lack, so an answer alone proves
nothing. `n` and log-probabilities must show in the reply. An extension counts only if the server
also refuses nonsense for it, which shows that it reads the field.
"""

from typing import Any

from loomwork.clients.errors import Refused, RequestRejected, ServerError
from loomwork.clients.openai_endpoint import Endpoint
from loomwork.clients.openai_wire import Reply
from loomwork.clients.requests import trivial_request
from loomwork.clients.startup import LACKS, Prober

_STANDARD = {"temperature": 1.0, "top_p": 1.0, "stop": ["qzx"]}
_EXTENSIONS = {"top_k": 50, "min_tokens": 0, "repetition_penalty": 1.0}
_CHOICE_CAPS = (8, 4, 2)  # services cap `n` without saying where
_MAX_BARE_PROMPT_TOKENS = 3  # in the trivial prompt, with a BOS
_TOP_TOKEN_CAPS = (20, 5)  # OpenAI's for a chat and for a completion


async def probe(endpoint: Endpoint, prober: Prober, is_trusted: bool) -> None:
    """Fill in `endpoint`. If the route does not work at all, the server's refusal is raised."""
    prompt, num_tokens = trivial_request(endpoint.is_chat)

    async def ask(fields: dict[str, Any], max_tokens: int = num_tokens) -> Reply:
        return await prober.ask(lambda: endpoint.complete(prompt, max_tokens, fields))

    async def attempt(fields: dict[str, Any], max_tokens: int = num_tokens) -> Reply | None:
        try:
            return await ask(fields, max_tokens)
        except ServerError:
            await ask({})  # raises if the fault is not these fields'
        except LACKS:
            return None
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
        plain = await ask({})
    except RequestRejected as error:
        if "max_completion_tokens" not in str(error):
            raise
        endpoint.length_field = "max_completion_tokens"
        plain = await ask({})
    num_counted = (plain.usage and plain.usage.prompt_tokens) or 0
    if not (endpoint.is_chat or is_trusted) and num_counted > _MAX_BARE_PROMPT_TOKENS:
        # As Ollama does. It would answer each step afresh, instead of continuing it.
        raise Refused(f"{endpoint.transport.url}{endpoint.path} wraps prompts in a chat template")
    endpoint.fields = await taken(_STANDARD)
    for name in sorted(await taken(_EXTENSIONS)):
        if not await attempt({name: "nonsense"}):
            endpoint.fields.add(name)
    endpoint.lifts_top_k = "top_k" in endpoint.fields and bool(await attempt({"top_k": -1}))
    for n in _CHOICE_CAPS:
        if reply := await attempt({"n": n}):
            endpoint.max_choices = n if len(reply.choices) == n else 1
            break
    for cap in _TOP_TOKEN_CAPS:
        if reply := await attempt(endpoint.logprob_fields(cap), max_tokens=1):
            endpoint.num_top_tokens = cap if len(reply.choices[0].first_top_logprobs) > 1 else 0
            break
