"""Checks at the start that a model's servers follow a schema. One may take it and ignore it."""

from msgspec.structs import replace

from loomwork.clients.errors import JobError, RequestRejected
from loomwork.clients.model import Model
from loomwork.clients.requests import Dialogue, Prompt, Sample
from loomwork.clients.tasks import gather
from loomwork.orchestrator.schemas import to_schema
from loomwork.orchestrator.settings.json_source import column_named
from loomwork.orchestrator.settings.models import GeneratorSettings
from loomwork.orchestrator.steps import sampling_for

# No model would write this key unless it was made to.
_KEY = "qzx"
_TRIAL = {"type": "object", "properties": {_KEY: {"type": "boolean"}}, "required": [_KEY]}
_TRIAL_TOKENS = 24


async def check_schemas(role: str, settings: GeneratorSettings, model: Model, chat: bool) -> None:
    """Only a sure sign refuses the job, since every reply is validated in any case."""
    # A server that knows of thinking holds a grammar back until a thought has closed.
    prompt: Prompt = "Hello" + "".join(settings.thinking)
    if chat and not model.tokenizer:
        prompt = Dialogue.asking("Hello")
    plain = replace(sampling_for(settings, 1, _TRIAL_TOKENS, 0), temperature=1.0)

    async def check(alone: Model) -> None:
        async def write(schema: object) -> Sample:
            try:
                sampling = replace(plain, schema=to_schema(schema).text)
                return (await alone.sample([prompt], sampling))[0][0]
            except RequestRejected as error:
                raise JobError(f"{model.name} cannot follow {role}.json_schema: {error}") from None

        if _is_free(await write(_TRIAL)):
            raise JobError(
                f"{alone.pool.replicas[0].client.transport.url} ignores {role}.json_schema"
            )
        if not column_named(settings.json_schema):
            await write(settings.json_schema)

    await gather(map(check, model.each_replica()))


def _is_free(sample: Sample) -> bool:
    """A model may spend all its tokens on space, or on a thought that is not shown."""
    if not (text := sample.text.strip()):
        return False
    return not text.startswith("{") or (sample.finish != "length" and _KEY not in text)
