from collections.abc import Sequence

from loomwork.clients.requests import ClassLogits, Prompt, Reading
from loomwork.clients.vllm import VllmClient


async def read_class_logits(
    client: VllmClient, prompts: Sequence[Prompt], query: ClassLogits
) -> list[Reading]:
    raise NotImplementedError
