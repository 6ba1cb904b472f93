from collections.abc import Sequence

from loomwork.clients.requests import Prompt, Reading, TopTokens
from loomwork.clients.vllm import VllmClient


async def read_top_tokens(
    client: VllmClient, prompts: Sequence[Prompt], query: TopTokens
) -> list[Reading]:
    raise NotImplementedError
