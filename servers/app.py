"""The local process's HTTP side: its routes, the API key, and errors as JSON."""

import hmac
from collections.abc import Callable, Iterable, Mapping
from contextlib import aclosing, suppress
from functools import partial
from typing import Protocol

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler, Middleware
from prometheus_client import CollectorRegistry, generate_latest

from loomwork.clients import wire
from loomwork.clients.chat_wire import ChatRequest
from loomwork.clients.errors import RequestRejected
from loomwork.clients.pooling_wire import PoolingRequest
from loomwork.servers.engine.core import Engine
from loomwork.servers.engine.loop import EngineLoop, wait_for_grammars
from loomwork.servers.metrics import EngineCollector
from loomwork.servers.routes import chat, classify, completions, pooling, tokens
from loomwork.servers.routes.generation import Generation


class _NamesModel(Protocol):
    model: str | None


def create_app(engines: Mapping[str, Engine], loop: EngineLoop, api_key: str) -> web.Application:
    routes = _Routes(engines, loop)
    middlewares = [_errors_as_json, _requiring(api_key)] if api_key else [_errors_as_json]
    app = web.Application(middlewares=middlewares, client_max_size=wire.MAX_BODY_BYTES)
    posts: dict[str, Handler] = {
        "/v1/completions": partial(routes.generate, wire.CompletionRequest, completions.begin),
        "/v1/chat/completions": partial(routes.generate, ChatRequest, chat.begin),
        "/tokenize": partial(routes.translate, wire.TokenizeRequest, tokens.tokenize),
        "/detokenize": partial(routes.translate, wire.DetokenizeRequest, tokens.detokenize),
        "/classify": routes.classify,
        "/pooling": routes.pool,
    }
    gets = {"/v1/models": routes.models, "/health": routes.health, "/metrics": routes.metrics}
    app.add_routes([*map(web.post, posts, posts.values()), *map(web.get, gets, gets.values())])
    return app


class _Routes:
    def __init__(self, engines: Mapping[str, Engine], loop: EngineLoop) -> None:
        self._engines = engines
        self._loop = loop
        self._registry = CollectorRegistry()
        self._registry.register(EngineCollector(engines))

    async def generate[S: wire.SamplingRequest](
        self, body_type: type[S], begin: Callable[[S, Engine], Generation], request: web.Request
    ) -> web.StreamResponse:
        body, engine = await self._read(request, body_type)
        if isinstance(body, wire.CompletionRequest) and body.is_a_reading:
            if engine.is_pair and body.max_tokens != 1:
                raise RequestRejected(
                    "a pair gives prompt_logprobs and logprob_token_ids only with max_tokens = 1, "
                    "since one of its models answers alone"
                )
            engine = engine.reader
        generation = begin(body, engine)
        if not body.stream:
            await self._loop.complete(engine, generation.sequences)
            return _reply(generation.whole())
        await wait_for_grammars(generation.sequences)  # while a refusal can still be a status
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream; charset=utf-8"})
        with suppress(ConnectionError):  # the reader has left
            await response.prepare(request)
            await response.write(_events(generation.first_chunks()))
            try:
                async with aclosing(self._loop.follow(engine, generation.sequences)) as updates:
                    async for news in updates:
                        await response.write(_events(generation.chunks(news)))
                last = _events(generation.last_chunks())
            except RequestRejected as error:
                last = _events([wire.ErrorReply(wire.ErrorDetail(str(error), 400))])
            await response.write_eof(last + b"data: [DONE]\n\n")
        return response

    async def classify(self, request: web.Request) -> web.Response:
        body, engine = await self._read(request, wire.ClassifyRequest)
        sequences = classify.to_sequences(body, engine)
        await self._loop.complete(engine, sequences)
        return _reply(classify.to_reply(body, engine, sequences))

    async def pool(self, request: web.Request) -> web.Response:
        body, engine = await self._read(request, PoolingRequest)
        return _reply(await pooling.answer(body, engine, partial(self._loop.complete, engine)))

    async def translate[B: _NamesModel](
        self, body_type: type[B], answer: Callable[[B, Engine], object], request: web.Request
    ) -> web.Response:
        return _reply(answer(*await self._read(request, body_type)))

    async def models(self, _: web.Request) -> web.Response:
        cards = [
            wire.ModelCard(
                name,
                engine.context_tokens,
                max_in_flight=engine.max_in_flight,
                task=engine.task,
                quantize=engine.quantize,
            )
            for name, engine in self._engines.items()
        ]
        return _reply(wire.ModelList(cards))

    async def health(self, _: web.Request) -> web.Response:
        return web.Response()

    async def metrics(self, _: web.Request) -> web.Response:
        return web.Response(text=generate_latest(self._registry).decode())

    async def _read[B: _NamesModel](
        self, request: web.Request, body_type: type[B]
    ) -> tuple[B, Engine]:
        # This also keeps out web pages, which cannot send JSON to another origin unasked.
        if request.content_type != "application/json":
            raise RequestRejected("Content-Type must be application/json")
        try:
            body = msgspec.json.decode(await request.read(), type=body_type)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise RequestRejected(str(error)) from error
        name = body.model = body.model or next(iter(self._engines))
        if name not in self._engines:
            raise web.HTTPNotFound(
                text=f"no model {name} here; there is {', '.join(self._engines)}"
            )
        return body, self._engines[name]


def _reply(body: object, status: int = 200) -> web.Response:
    return web.json_response(body=msgspec.json.encode(body), status=status)


def _events(bodies: Iterable[object]) -> bytes:
    return b"".join(b"data: %b\n\n" % msgspec.json.encode(body) for body in bodies)


def _requiring(api_key: str) -> Middleware:
    expected = f"Bearer {api_key}".encode(errors="surrogateescape")

    @web.middleware
    async def check(request: web.Request, handler: Handler) -> web.StreamResponse:
        given = request.headers.get("Authorization", "").encode(errors="surrogateescape")
        if request.path != "/health" and not hmac.compare_digest(given, expected):
            raise web.HTTPUnauthorized(text="this server needs its API key")
        return await handler(request)

    return check


@web.middleware
async def _errors_as_json(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except RequestRejected as error:
        status, message = 400, str(error)
    except web.HTTPClientError as error:
        status, message = error.status, error.text or error.reason
    return _reply(wire.ErrorReply(wire.ErrorDetail(message, status)), status)
