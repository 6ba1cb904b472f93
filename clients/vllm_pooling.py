"""vLLM's /pooling, spoken to one server."""

from collections.abc import Sequence

from loomwork.clients.requests import Prompt, Reading
from loomwork.clients.token_logits import TokenLogits
from loomwork.clients.vllm import VllmClient


async def read_token_logits(
    client: VllmClient, prompts: Sequence[Prompt], query: TokenLogits
) -> list[Reading]:
    raise NotImplementedError
