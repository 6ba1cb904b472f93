"""From a role's settings to a connection with its model."""

import os
import re
import ssl
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import aiohttp

from loomwork.clients.connect import connect
from loomwork.clients.errors import JobError, RowError
from loomwork.clients.http import Access, Transport
from loomwork.clients.model import Model
from loomwork.clients.pool import Patience
from loomwork.clients.proxies import proxy_for
from loomwork.orchestrator.settings.models import API_KEY_VARIABLE, VARIABLE, ModelSettings
from loomwork.orchestrator.settings.section import Chat


async def reach(
    role: ModelSettings,
    session: aiohttp.ClientSession,
    own_urls: list[str],
    has_default_key: bool = False,
) -> Model:
    """Connect to the role's `servers`, or else to those that the run has started for it."""
    transports = _transports(role, session, has_default_key) if role.servers else []
    transports += [Transport(session, url) for url in own_urls]
    patience = Patience(role.timeout_seconds, role.outage_seconds)
    dialect = None if role.dialect == "auto" else role.dialect
    return await connect(
        role.model,
        transports,
        patience,
        role.max_in_flight,
        dialect,
        role.context_tokens,
        role.weights,
    )


async def resolve_chat(model: Model, chat: Chat, setting: str) -> bool:
    """Whether the model's chat template is to be used."""
    if model.template:
        try:
            has_chat = bool(chat and await model.template.frame())
        except RowError as error:
            raise JobError(
                f"cannot apply the chat template of {model.name}: {error}. "
                f"To go without it, set {setting} = false"
            ) from error
    else:
        has_chat = model.abilities.dialogue is not None
    if chat is True and not has_chat:
        lack = "template" if model.tokenizer else "API in use"
        raise JobError(f"{setting} is true, but {model.name} has no chat {lack}")
    if not chat and not model.abilities.text:
        raise JobError(f"{setting} is false, but {model.name} has only a chat API")
    return bool(chat) and has_chat


def api_key(variable: str = API_KEY_VARIABLE) -> str:
    key = _variable(variable)
    if not key and variable != API_KEY_VARIABLE:
        # Not quoted, in case it is the key itself.
        raise JobError("api_key_env must be the name of an environment variable that is set")
    return key


def _transports(
    role: ModelSettings, session: aiohttp.ClientSession, has_default_key: bool
) -> list[Transport]:
    secrets = []

    def look_up(match: re.Match[str]) -> str:
        if not (value := _variable(match[1])):
            raise JobError(f"`headers` uses the environment variable {match[1]}, which is not set")
        secrets.append(value)
        return value

    headers = {name: VARIABLE.sub(look_up, value) for name, value in role.headers.items()}
    key_file = _KeyFile(role.api_key_file) if role.api_key_file else None
    variable = role.api_key_env or (API_KEY_VARIABLE if has_default_key else None)
    key = key_file.key if key_file else api_key(variable) if variable else ""
    access = Access(headers, tuple(secrets), key_file.reread if key_file else None, _tls(role))
    return [
        Transport(session, url, key, replace(access, proxy=proxy_for(url))) for url in role.servers
    ]


class _KeyFile:
    """Its path is never quoted, in case it is the key itself."""

    def __init__(self, path: str) -> None:
        self._path = Path(os.path.expanduser(path))  # noqa: PTH111  (this one never raises)
        self.key = self._read()

    def reread(self) -> str:
        """A file that is being replaced leaves the key as it was."""
        with suppress(JobError):
            self.key = self._read()
        return self.key

    def _read(self) -> str:
        try:
            key = self._path.read_text(encoding="utf-8-sig", errors="replace").strip()
        except OSError as error:
            raise JobError(f"cannot read api_key_file: {error.strerror}") from None
        if not (key and key.isascii() and key.isprintable()):
            raise JobError("api_key_file must hold the key alone, on one line")
        return key


def _variable(name: str) -> str:
    value = os.environ.get(name, "").strip()
    if not value.isprintable():
        raise JobError(f"the key in {name} has a control character in it")
    return value


def _tls(role: ModelSettings) -> ssl.SSLContext | None:
    if role.ca_file is None:
        return None
    try:
        return ssl.create_default_context(cafile=os.path.expanduser(role.ca_file))  # noqa: PTH111
    except ssl.SSLError:
        raise JobError(f"ca_file {role.ca_file} holds no certificates in PEM form") from None
    except OSError as error:
        raise JobError(f"cannot read ca_file {role.ca_file}: {error.strerror}") from None
