"""Checks at the start that the generator or the prompter can do its part of a job."""

from loomwork.clients.abilities import EXTENSIONS
from loomwork.clients.errors import JobError
from loomwork.clients.log import log
from loomwork.clients.model import Model
from loomwork.orchestrator.access import resolve_chat
from loomwork.orchestrator.job import Job, PromptSettings
from loomwork.orchestrator.prompts import PromptBuilder
from loomwork.orchestrator.scene import Writer
from loomwork.orchestrator.schema_check import check_schemas
from loomwork.orchestrator.settings.models import DEFAULT_TOP_K, GeneratorSettings
from loomwork.orchestrator.settings.search import STEPWISE, SearchSettings
from loomwork.orchestrator.steps import sampling_for


async def prepare_writer(
    role: str, settings: GeneratorSettings, prompt: PromptSettings, job: Job, model: Model
) -> Writer:
    """Its settings have the choices that they left open made."""
    if model.task != "causal":
        raise JobError(f"{model.name} cannot be the {role}: it does not continue a text")
    section = "input" if role == "generator" else role
    chat = await _choose_chat(section, prompt, job.search, model)
    await _check_framing(section, prompt, model, chat)
    if settings.step_delimiter and not model.tokenizer:
        raise JobError(f"{role}.step_delimiter needs token ids, which {model.name} does not give")
    settings = settle_sampling(settings, model, chat, role)
    await model.check(sampling_for(settings, n=1, max_tokens=1, min_tokens=0), chat)
    if settings.json_schema is not None:
        if prompt.response_start and not model.tokenizer:
            raise JobError(f"a schema after a thought needs token ids, which {model.name} lacks")
        await check_schemas(role, settings, model, chat)
    dialect = model.abilities.dialect
    log.info(role, model=model.name, chat_template=chat, dialect=dialect, top_k=settings.top_k)
    return Writer(settings, model, PromptBuilder(prompt, model, chat, settings.thinking))


async def _check_framing(section: str, prompt: PromptSettings, model: Model, chat: bool) -> None:
    for name in ("system", "tools", "chat_template_kwargs"):
        if getattr(prompt, name) and not chat:
            raise JobError(f"{section}.{name} needs a chat template, and none is in use")
    if model.template and prompt.tools and not await model.template.shows("tools"):
        raise JobError(f"the chat template of {model.name} ignores {section}.tools")
    if model.template and prompt.framing:
        await model.template.frame(prompt.framing)


def settle_sampling(
    settings: GeneratorSettings, model: Model, chat: bool, role: str = "generator"
) -> GeneratorSettings:
    """Refuse what the server would ignore, and give `top_k` the default that it can honour."""
    extensions = model.abilities.route(chat).extensions
    for name, off in EXTENSIONS.items():
        if getattr(settings, name) not in (None, off) and name not in extensions:
            raise JobError(
                f"{role}.{name} is set, but the server of {model.name} "
                f"({model.abilities.dialect}) refuses or ignores it. Leave it out"
            )
    if settings.min_tokens and settings.stop and not model.tokenizer:
        raise JobError(
            f"{role}.min_tokens cannot hold back {role}.stop, since the server of "
            f"{model.name} gives no token ids. Leave one of them out"
        )
    if settings.top_k is not None:
        return settings
    return settings.model_copy(update={"top_k": DEFAULT_TOP_K if "top_k" in extensions else 0})


async def _choose_chat(
    section: str, prompt: PromptSettings, search: SearchSettings, model: Model
) -> bool:
    """A chat API cannot continue a response, and without a tokenizer only it has the template."""
    chat = await resolve_chat(model, prompt.chat, f"{section}.chat")
    if search.strategy in STEPWISE or search.is_own:
        need, cure = f"{search.strategy} searches in steps", "use --strategy best_of_n"
    elif prompt.response_start:
        need, cure = f"{section}.response_start is set", "leave it out"
    else:
        return chat
    if model.tokenizer or not chat:
        return chat
    if not model.abilities.text:
        raise JobError(
            f"{need}, but {model.name} has only a chat API, which cannot continue a "
            f"response: {cure}"
        )
    advice = f"write the model's chat framing in {section}.template and set {section}.chat = false"
    if prompt.chat is True:
        raise JobError(
            f"{need}, but {model.name} applies its template only in a chat API, which cannot "
            f"continue a response: {cure}, or {advice}"
        )
    log.warning(f"{need}, so prompts go without a chat template. For a chat model, {advice}")
    return False
