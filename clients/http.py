"""The transport: one JSON exchange with one server, with failures translated into our errors."""

import base64
import html
import json
import re
import resource
import ssl
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import quote, unquote, unquote_to_bytes, urlsplit

import aiohttp
import msgspec

from loomwork.clients.errors import BadReply, JobError, ServerDown
from loomwork.clients.statuses import failure
from loomwork.clients.wire import ErrorReply

type Body = msgspec.Struct | dict[str, Any]

MAX_REPLY_BYTES = 256 * 2**20
_MAX_ERROR_CHARS = 400
_WANTED_OPEN_FILES = 2**16


@dataclass(frozen=True, repr=False)
class Access:
    """What a server needs besides a key. `secrets` are kept out of every message."""

    headers: Mapping[str, str] = field(default_factory=dict)
    secrets: tuple[str, ...] = ()
    reread_key: Callable[[], str] | None = None
    tls: ssl.SSLContext | None = None
    proxy: str | None = None


class _BoundedResponse(aiohttp.ClientResponse):
    async def read(self) -> bytes:
        """A reply that never ends must not take all the memory."""
        if self._body is not None:
            return self._body
        chunks, size = [], 0
        while chunk := await self.content.readany():
            chunks.append(chunk)
            if (size := size + len(chunk)) > MAX_REPLY_BYTES:
                chunks.clear()  # the error's traceback keeps this frame
                raise BadReply(f"{self.url} sent over {MAX_REPLY_BYTES / 2**20:g} MiB in one reply")
        self._body = b"".join(chunks)  # where `text` and `json` look for it
        return self._body


def open_session() -> aiohttp.ClientSession:
    # The scheduler bounds the requests in flight, and the pool times them. vLLM closes a
    # connection after five idle seconds, so ours must be dropped sooner.
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=_max_connections(), keepalive_timeout=4),
        timeout=aiohttp.ClientTimeout(total=None, sock_connect=10),
        response_class=_BoundedResponse,
    )


def _max_connections() -> int:
    """A fleet needs more sockets than the usual soft limit, and the run folder needs files too."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft == resource.RLIM_INFINITY:
        return 0
    wanted = _WANTED_OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, _WANTED_OPEN_FILES)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0] * 3 // 4


class Transport:
    """Paths are from `url`, the server's root. OpenAI's routes are under one of `api_paths`."""

    def __init__(
        self,
        session: aiohttp.ClientSession,
        url: str,
        api_key: str = "",
        access: Access | None = None,
    ) -> None:
        self.url = url.rstrip("/").removesuffix("/v1")
        self.api_paths = _api_paths(urlsplit(url).path.rstrip("/"))
        self._session = session
        self._access = access = access or Access()
        self._secrets = {*access.secrets, *_secrets_of_proxy(access.proxy)}
        self._use_key(api_key)

    async def call[T](self, path: str, body: Body | None, reply_type: type[T]) -> T:
        return self._decode(path, await self.fetch(path, body), reply_type)

    async def fetch(self, path: str, body: Body | None = None) -> bytes:
        """POST `body`, or GET if there is none."""
        async with self._exchange(path, body) as response:
            return await response.read()

    async def events[T](self, path: str, body: Body, event_type: type[T]) -> AsyncGenerator[T]:
        """The server-sent events of a streamed reply."""
        async with self._exchange(path, body) as response:
            async for line in response.content:
                name, _, data = line.partition(b":")
                if name != b"data":
                    continue
                if (data := data.strip()) == b"[DONE]":
                    return
                if data.startswith(b'{"error"'):  # too late for a status
                    raise self._failure(self.url + path, 500, data, {})
                yield self._decode(path, data, event_type)
        raise BadReply(f"{self.url}{path} cut its reply short")

    @asynccontextmanager
    async def _exchange(
        self, path: str, body: Body | None
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        url = self.url + path
        try:
            for may_repeat in (True, False):
                key = self._api_key
                async with self._session.request(
                    "GET" if body is None else "POST",
                    url,
                    data=None if body is None else msgspec.json.encode(body),
                    headers=self._headers,
                    allow_redirects=False,  # prompts and keys go only where the user pointed them
                    proxy=self._access.proxy,
                    ssl=self._access.tls or True,
                ) as response:
                    if response.status == 200:
                        yield response
                        return
                    content = await response.read()
                    if not (response.status == 401 and may_repeat and self._has_other_key(key)):
                        raise self._failure(url, response.status, content, response.headers)
        except aiohttp.ClientError as error:
            raise self._unreachable(url, error) from None

    def _use_key(self, key: str) -> None:
        self._api_key = key
        self._secrets.add(key)
        headers = {"content-type": "application/json"}
        headers |= {"authorization": f"Bearer {key}"} if key else {}
        self._headers = headers | {name.lower(): v for name, v in self._access.headers.items()}

    def _has_other_key(self, refused: str) -> bool:
        if self._access.reread_key:
            self._use_key(self._access.reread_key())
        return self._api_key != refused

    def _unreachable(self, url: str, error: aiohttp.ClientError) -> Exception:
        if isinstance(error, aiohttp.ClientConnectorCertificateError):
            cause = error.certificate_error
            return JobError(
                f"the certificate of {self.url} is not trusted: "
                f"{getattr(cause, 'verify_message', cause)}. For a private CA, set `ca_file`"
            )
        if isinstance(error, aiohttp.ClientHttpProxyError):
            kind = JobError if error.status in (403, 407) else ServerDown
            return kind(f"the proxy for {self.url} answered {error.status}")
        by_proxy = " (through a proxy)" if self._access.proxy else ""
        return ServerDown(f"{url}{by_proxy}: {self._quote(str(error) or type(error).__name__)}")

    def _decode[T](self, path: str, content: bytes, reply_type: type[T]) -> T:
        try:
            return msgspec.json.decode(content, type=reply_type)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            problem = self._quote(str(error))
            raise BadReply(f"{self.url}{path} sent an unusable reply: {problem}") from None

    def _failure(
        self, url: str, status: int, content: bytes, headers: Mapping[str, str]
    ) -> Exception:
        text = content.decode(errors="replace")
        try:
            text = msgspec.json.decode(text, type=ErrorReply).error.message
        except (msgspec.DecodeError, RecursionError):
            text = text.strip()
        return failure(f"{url} answered {status}: {self._quote(text)}", status, content, headers)

    def _quote(self, text: str) -> str:
        """A server's words, fit for a log: some servers echo the key that they refuse."""
        spelt = {each for secret in self._secrets if secret for each in _spellings(secret)}
        for secret in sorted(spelt, key=len, reverse=True):
            text = text.replace(secret, "<key>")
        return text[:_MAX_ERROR_CHARS]


def _secrets_of_proxy(url: str | None) -> tuple[str, ...]:
    parts = urlsplit(url or "")
    if not parts.password:
        return ()
    login = unquote_to_bytes(f"{parts.username}:{parts.password}")
    return parts.password, unquote(parts.password), base64.b64encode(login).decode()


def _spellings(secret: str) -> set[str]:
    """As it is, and as JSON, a URL or a page would hold it."""
    in_json = json.dumps(secret)[1:-1]
    return {secret, in_json, in_json.replace("/", r"\/"), quote(secret, ""), html.escape(secret)}


def _api_paths(path: str) -> tuple[str, ...]:
    """The likelier first: a path such as /v1beta/openai has its version in it already."""
    if path.endswith("/v1"):
        return ("/v1",)
    return ("", "/v1") if re.search(r"/v\d", path) else ("/v1", "")
