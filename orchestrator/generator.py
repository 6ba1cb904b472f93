"""Checks at the start that the generator can do its part of a job."""

from loomwork.clients.abilities import EXTENSIONS
from loomwork.clients.errors import JobError
from loomwork.clients.log import log
from loomwork.clients.model import Model
from loomwork.orchestrator.access import resolve_chat
from loomwork.orchestrator.job import Job
from loomwork.orchestrator.prompts import PromptBuilder
from loomwork.orchestrator.settings.models import DEFAULT_TOP_K, GeneratorSettings
from loomwork.orchestrator.steps import sampling_for

# The others grow a response in steps.
_WHOLE_RESPONSE_STRATEGIES = {"best_of_n"}


async def prepare_generator(job: Job, generator: Model) -> tuple[PromptBuilder, GeneratorSettings]:
    """The settings come back with the choices that they left open made."""
    if generator.task != "causal":
        raise JobError(f"{generator.name} cannot be the generator: it does not continue a text")
    chat = await _choose_chat(job, generator)
    settings = settle_sampling(job.generator, generator, chat)
    await generator.check(sampling_for(settings, n=1, max_tokens=1, min_tokens=0), chat)
    dialect = generator.abilities.dialect
    log.info(
        "generator", model=generator.name, chat_template=chat, dialect=dialect, top_k=settings.top_k
    )
    return PromptBuilder(job.input, generator.tokenizer, chat), settings


def settle_sampling(settings: GeneratorSettings, model: Model, chat: bool) -> GeneratorSettings:
    """Refuse what the server would ignore, and give `top_k` the default that it can honour."""
    extensions = model.abilities.route(chat).extensions
    for name, off in EXTENSIONS.items():
        if getattr(settings, name) not in (None, off) and name not in extensions:
            raise JobError(
                f"generator.{name} is set, but the server of {model.name} "
                f"({model.abilities.dialect}) refuses or ignores it. Leave it out"
            )
    if settings.min_tokens and settings.stop and not model.tokenizer:
        raise JobError(
            f"generator.min_tokens cannot hold back generator.stop, since the server of "
            f"{model.name} gives no token ids. Leave one of them out"
        )
    if settings.top_k is not None:
        return settings
    return settings.model_copy(update={"top_k": DEFAULT_TOP_K if "top_k" in extensions else 0})


async def _choose_chat(job: Job, model: Model) -> bool:
    """A chat API cannot continue a response, and without a tokenizer only it has the template."""
    chat = await resolve_chat(model, job.input.chat, "input.chat")
    if job.search.strategy not in _WHOLE_RESPONSE_STRATEGIES:
        need, cure = f"{job.search.strategy} searches in steps", "use --strategy best_of_n"
    elif job.input.response_start:
        need, cure = "input.response_start is set", "leave it out"
    else:
        return chat
    if model.tokenizer or not chat:
        return chat
    if not model.abilities.text:
        raise JobError(
            f"{need}, but {model.name} has only a chat API, which cannot continue a "
            f"response: {cure}"
        )
    advice = "write the model's chat framing in input.template and set input.chat = false"
    if job.input.chat is True:
        raise JobError(
            f"{need}, but {model.name} applies its template only in a chat API, which cannot "
            f"continue a response: {cure}, or {advice}"
        )
    log.warning(f"{need}, so prompts go without a chat template. For a chat model, {advice}")
    return False
