"""Checks at the start that the generator can do its part of a job."""

from loomwork.clients.errors import JobError
from loomwork.clients.log import log
from loomwork.clients.model import Model
from loomwork.orchestrator.access import resolve_chat
from loomwork.orchestrator.job import Job
from loomwork.orchestrator.prompts import PromptBuilder
from loomwork.orchestrator.steps import sampling_for


async def prepare_generator(job: Job, generator: Model) -> PromptBuilder:
    if generator.task != "causal":
        raise JobError(f"{generator.name} cannot be the generator: it does not continue a text")
    await generator.check(sampling_for(job.generator, n=1, max_tokens=1, min_tokens=0))
    chat = await resolve_chat(generator, job.input.chat, "input.chat") is not None
    log.info("generator", model=generator.name, chat_template=chat)
    return PromptBuilder(job.input, generator.tokenizer, chat)
