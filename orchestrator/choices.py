"""Samples more choices than a server takes in one request."""

from msgspec.structs import replace

from loomwork.clients.model import Model
from loomwork.clients.requests import Prompt, Sample, Sampling
from loomwork.clients.tasks import gather
from loomwork.orchestrator.scheduler import Ticket


async def sample_in_parts(
    ticket: Ticket, model: Model, prompt: Prompt, sampling: Sampling
) -> list[Sample]:
    """Each part is scheduled and retried by itself, so a rate limit loses none of the others."""
    n, size = sampling.n, model.abilities.max_choices
    if not sampling.temperature:
        return await ticket.sample(model, prompt, replace(sampling, n=1)) * n
    parts = await gather(
        ticket.sample(model, prompt, replace(sampling, n=min(size, n - start)))
        for start in range(0, n, size)
    )
    return [sample for part in parts for sample in part]
