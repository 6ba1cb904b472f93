"""A proxy on loopback that spoils the replies of the server behind it."""

import asyncio
import json
from collections import Counter
from contextlib import asynccontextmanager
from typing import NamedTuple

import aiohttp
from aiohttp import web

from tests.support.toy_server import error

STATUSES = (400, 404, 429, 500, 502, 503)
BROKEN = ("hang up", "cut short", "html", "endless", "nested")
WRONG = ("too few", "nan", "-9999")  # well-formed JSON, or nearly
HANGING = ("silence", "trickle")


class Call(NamedTuple):
    route: str  # the end of its path, or "generate" or "judge"
    content: bytes
    headers: dict


class FaultyProxy:
    def __init__(self, upstream):
        self.upstream = upstream
        self.url = None
        # Gives a call's fault: one of those above, a response to send, or None.
        self.fault = lambda call: None
        self.num_faults = Counter()  # by route
        self._port = 0

    @asynccontextmanager
    async def running(self):
        async with aiohttp.ClientSession() as self._session:
            await self.open()
            try:
                yield self
            finally:
                await self.close()

    async def open(self):
        """After `close`, at the same URL."""
        app = web.Application(client_max_size=0)
        app.router.add_route("*", "/{path:.*}", self._handle)
        self._runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.01)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", self._port).start()
        self._port = self._runner.addresses[0][1]
        self.url = f"http://127.0.0.1:{self._port}"

    async def close(self):
        await self._runner.cleanup()

    async def _handle(self, request):
        content, route = await request.read(), request.path.rpartition("/")[2]
        if route == "completions":
            route = "judge" if b"logprob_token_ids" in content else "generate"
        fault = self.fault(Call(route, content, request.headers))
        self.num_faults[route] += fault is not None
        if isinstance(fault, web.Response):
            return fault
        if isinstance(fault, int):
            return error(fault, "a fault")
        try:
            async with self._session.request(
                request.method,
                self.upstream + request.path,
                data=content,
                headers={"Content-Type": "application/json"},
            ) as response:
                status, reply = response.status, await response.read()
        except aiohttp.ClientError:
            return error(502, "no server")
        if fault is None or status != 200:
            return web.Response(status=status, body=reply)
        return await _spoil(fault, request, reply)


async def _spoil(fault, request, reply):
    match fault:
        case "html":
            return web.Response(text="<html>Welcome</html>", content_type="text/html")
        case "nested":
            return web.Response(body=b'{"x":' + b"[" * 10**6)
        case "too few" | "nan" | "-9999":
            return web.Response(text=_falsified(fault, reply))
        case "silence":
            await asyncio.Event().wait()
    response = web.StreamResponse()
    if fault == "cut short":
        response.content_length = len(reply)
    if fault != "hang up":
        await response.prepare(request)
        await response.write(reply[: len(reply) // 2])
    while fault in ("endless", "trickle") and not request.transport.is_closing():
        await response.write(b" " * (2**18 if fault == "endless" else 1))
        await asyncio.sleep(0 if fault == "endless" else 0.02)
    request.transport.close()
    return response


def _falsified(fault, content):
    """The last item of its list is dropped or falsified. A reply with no such thing is emptied."""
    reply = json.loads(content) if content.startswith(b"{") else {}
    items = reply.get("choices") or reply.get("data") or reply.get("tokens")
    if items and fault == "too few":
        items.pop()
    elif "choices" in reply:
        logprobs = items[-1]["logprobs"]
        logprobs["token_logprobs"][0] = float(fault)
        logprobs["top_logprobs"] = [
            dict.fromkeys(t, float(fault)) for t in logprobs["top_logprobs"]
        ]
    elif "usage" in reply:
        items[-1]["probs"][0] = float(fault)
    else:
        reply = {}
    return json.dumps(reply)
