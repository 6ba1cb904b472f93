from collections.abc import Sequence

from loomwork.clients.requests import Likelihood, Prompt, Reading
from loomwork.clients.vllm import VllmClient


async def read_likelihoods(
    client: VllmClient, prompts: Sequence[Prompt], query: Likelihood
) -> list[Reading]:
    raise NotImplementedError
