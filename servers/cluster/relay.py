"""A URL on the driver's loopback for a server on another node's. No node opens a port for it."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from aiohttp import web

from loomwork.clients.wire import MAX_BODY_BYTES
from loomwork.servers.fleet.process import Ended
from loomwork.servers.fleet.server import LOOPBACK, Server
from loomwork.servers.fleet.site import Door


@asynccontextmanager
async def open_relay() -> AsyncIterator[Door]:
    server: Server | None = None

    def lead_to(new: Server) -> None:
        nonlocal server
        server = new

    async def relay(request: web.Request) -> web.Response:
        # This keeps out web pages, which cannot send JSON to another origin unasked.
        if request.method != "GET" and request.content_type != "application/json":
            raise web.HTTPUnsupportedMediaType
        if server is None:
            raise web.HTTPBadGateway(text="the server is starting")
        try:
            reply = await server.exchange(request.method, request.path_qs, await request.read())
        except Ended as end:
            raise web.HTTPBadGateway(text=f"the server {end}") from None
        return web.Response(status=reply.status, body=reply.body, content_type=reply.content_type)

    app = web.Application(client_max_size=MAX_BODY_BYTES)
    app.router.add_route("*", "/{path:.*}", relay)
    runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=0.1)
    await runner.setup()
    try:
        await web.TCPSite(runner, LOOPBACK, 0, backlog=1024).start()
        yield Door(f"http://{LOOPBACK}:{runner.addresses[0][1]}", None, lead_to)
    finally:
        await runner.cleanup()
