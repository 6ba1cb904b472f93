"""The local process's HTTP routes."""

from collections.abc import Mapping
from typing import TypeVar

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler
from prometheus_client import CollectorRegistry, generate_latest

from loomwork.clients import wire
from loomwork.clients.errors import RequestRejected
from loomwork.servers import completions
from loomwork.servers.engine.core import Engine
from loomwork.servers.engine.loop import EngineLoop
from loomwork.servers.metrics import EngineCollector

T = TypeVar("T")

_MAX_BODY_BYTES = 256 * 2**20


def create_app(engines: Mapping[str, Engine], loop: EngineLoop) -> web.Application:
    registry = CollectorRegistry()
    registry.register(EngineCollector(engines))

    def find(name: str | None) -> tuple[str, Engine]:
        name = name or next(iter(engines))
        if name not in engines:
            raise web.HTTPNotFound(text=f"no model {name} here; there is {', '.join(engines)}")
        return name, engines[name]

    async def complete(request: web.Request) -> web.Response:
        body = await _read(request, wire.CompletionRequest)
        name, engine = find(body.model)
        sequences = completions.to_sequences(body, engine)
        await loop.complete(engine, sequences)
        return _reply(completions.to_completion(body, name, engine, sequences))

    async def tokenize(request: web.Request) -> web.Response:
        body = await _read(request, wire.TokenizeRequest)
        return _reply(completions.tokenize(body, find(body.model)[1]))

    async def detokenize(request: web.Request) -> web.Response:
        body = await _read(request, wire.DetokenizeRequest)
        _, engine = find(body.model)
        completions.check_token_ids(body.tokens, engine)
        text = engine.tokenizer.backend_tokenizer.decode(body.tokens, skip_special_tokens=False)
        return _reply(wire.Detokenized(text))

    async def models(_: web.Request) -> web.Response:
        cards = [
            wire.ModelCard(name, engine.context_tokens, max_in_flight=engine.max_in_flight)
            for name, engine in engines.items()
        ]
        return _reply(wire.ModelList(cards))

    async def health(_: web.Request) -> web.Response:
        return web.Response()

    async def metrics(_: web.Request) -> web.Response:
        return web.Response(text=generate_latest(registry).decode())

    app = web.Application(middlewares=[_errors_as_json], client_max_size=_MAX_BODY_BYTES)
    app.add_routes(
        [
            web.post("/v1/completions", complete),
            web.post("/tokenize", tokenize),
            web.post("/detokenize", detokenize),
            web.get("/v1/models", models),
            web.get("/health", health),
            web.get("/metrics", metrics),
        ]
    )
    return app


async def _read(request: web.Request, body_type: type[T]) -> T:
    # This also keeps out web pages, which cannot send JSON to another origin unasked.
    if request.content_type != "application/json":
        raise RequestRejected("Content-Type must be application/json")
    try:
        return msgspec.json.decode(await request.read(), type=body_type)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise RequestRejected(str(error)) from error


def _reply(body: msgspec.Struct, status: int = 200) -> web.Response:
    return web.json_response(body=msgspec.json.encode(body), status=status)


@web.middleware
async def _errors_as_json(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except RequestRejected as error:
        status, message = 400, str(error)
    except web.HTTPClientError as error:
        status, message = error.status, error.text or error.reason
    return _reply(wire.ErrorReply(wire.ErrorDetail(message, status)), status)
