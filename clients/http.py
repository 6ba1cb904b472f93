"""The transport: one JSON exchange with one server, with failures translated into our errors."""

from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import asynccontextmanager
from typing import TypeVar

import aiohttp
import msgspec

from loomwork.clients.errors import BadReply, JobError, Overloaded, RequestRejected, ServerDown
from loomwork.clients.wire import ErrorReply

T = TypeVar("T")

_MAX_ERROR_CHARS = 400


def open_session() -> aiohttp.ClientSession:
    # The scheduler bounds the requests in flight, and the pool times them. vLLM closes a
    # connection after five idle seconds, so ours must be dropped sooner.
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=4),
        timeout=aiohttp.ClientTimeout(total=None, sock_connect=10),
    )


class Transport:
    def __init__(self, session: aiohttp.ClientSession, url: str, api_key: str = "") -> None:
        self.url = url.rstrip("/").removesuffix("/v1")
        self._session = session
        self._api_key = api_key
        self._headers = {"Content-Type": "application/json"}
        if api_key:
            self._headers["Authorization"] = f"Bearer {api_key}"

    async def call(self, path: str, body: msgspec.Struct | None, reply_type: type[T]) -> T:
        return self._decode(path, await self.fetch(path, body), reply_type)

    async def fetch(self, path: str, body: msgspec.Struct | None = None) -> bytes:
        """POST `body`, or GET if there is none."""
        async with self._exchange(path, body) as response:
            return await response.read()

    async def events(
        self, path: str, body: msgspec.Struct, event_type: type[T]
    ) -> AsyncGenerator[T]:
        """The server-sent events of a streamed reply."""
        async with self._exchange(path, body) as response:
            async for line in response.content:
                field, _, data = line.partition(b":")
                if field != b"data":
                    continue
                if (data := data.strip()) == b"[DONE]":
                    return
                if data.startswith(b'{"error"'):  # too late for a status
                    raise self._failure(self.url + path, 500, data)
                yield self._decode(path, data, event_type)
        raise BadReply(f"{self.url}{path} cut its reply short")

    @asynccontextmanager
    async def _exchange(
        self, path: str, body: msgspec.Struct | None
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        url = self.url + path
        try:
            async with self._session.request(
                "GET" if body is None else "POST",
                url,
                data=None if body is None else msgspec.json.encode(body),
                headers=self._headers,
                allow_redirects=False,  # prompts and keys go only where the user pointed them
            ) as response:
                if response.status != 200:
                    raise self._failure(url, response.status, await response.read())
                yield response
        except aiohttp.ClientError as error:
            raise ServerDown(f"{url}: {self._quote(str(error) or type(error).__name__)}") from None

    def _decode(self, path: str, content: bytes, reply_type: type[T]) -> T:
        try:
            return msgspec.json.decode(content, type=reply_type)
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            problem = self._quote(str(error))
            raise BadReply(f"{self.url}{path} sent an unusable reply: {problem}") from None

    def _failure(self, url: str, status: int, content: bytes) -> Exception:
        text = content.decode(errors="replace")
        try:
            text = msgspec.json.decode(text, type=ErrorReply).error.message
        except msgspec.DecodeError:
            text = text.strip()
        message = f"{url} answered {status}: {self._quote(text)}"
        if status in (400, 413, 422):
            return RequestRejected(message)
        if status in (429, 503):
            return Overloaded(message)
        if status in (408, 502, 504):
            return ServerDown(message)
        if status in (401, 403):
            return JobError(f"{message}. Put its key in LOOMWORK_API_KEY, or set `api_key_env`")
        return JobError(message) if status < 500 else BadReply(message)

    def _quote(self, text: str) -> str:
        """A server's words, fit for a log: some servers echo the key that they refuse."""
        if self._api_key:
            text = text.replace(self._api_key, "<key>")
        return text[:_MAX_ERROR_CHARS]
