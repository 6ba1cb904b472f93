"""From a role's settings to a connection with its model."""

import os

import aiohttp

from loomwork.clients.connect import connect
from loomwork.clients.errors import JobError
from loomwork.clients.http import Transport
from loomwork.clients.model import Model
from loomwork.clients.pool import Patience
from loomwork.clients.tokenizer import ChatFrame
from loomwork.orchestrator.settings.models import API_KEY_VARIABLE, ModelSettings
from loomwork.orchestrator.settings.section import Chat


async def reach(role: ModelSettings, session: aiohttp.ClientSession, own_urls: list[str]) -> Model:
    """Connect to the role's `servers`, or else to those that the run has started for it."""
    transports = [Transport(session, url, api_key(role.api_key_env)) for url in role.servers]
    transports += [Transport(session, url) for url in own_urls]
    patience = Patience(role.timeout_seconds, role.outage_seconds)
    return await connect(role.model, transports, patience, role.max_in_flight)


async def resolve_chat(model: Model, chat: Chat, setting: str) -> ChatFrame | None:
    """The model's chat framing if it is to be used."""
    frame = await model.tokenizer.chat_frame() if chat else None
    if chat is True and frame is None:
        raise JobError(f"{setting} is true, but {model.name} has no chat template")
    return frame


def api_key(variable: str = API_KEY_VARIABLE) -> str:
    key = os.environ.get(variable, "").strip()
    if not key and variable != API_KEY_VARIABLE:
        # Not quoted, in case it is the key itself.
        raise JobError("api_key_env must be the name of an environment variable that is set")
    if not key.isprintable():
        raise JobError(f"the key in {variable} has a control character in it")
    return key
