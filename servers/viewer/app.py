"""The page's files, the three questions that it asks, and the task that keeps the index fresh."""

import asyncio
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec
from aiohttp import web

from loomwork.servers.viewer import folder as run_folder
from loomwork.servers.viewer import guard
from loomwork.servers.viewer.index import Query, RowIndex
from loomwork.servers.viewer.threads import off_loop

_STATIC = Path(__file__).with_name("static")
# Not left to `mimetypes`, which depends on the system: a module of another type does not run.
_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
_FOLLOW_SECONDS = 0.25


class Viewer:
    def __init__(self, folder: Path, index: RowIndex) -> None:
        self._folder = folder
        self._index = index
        self._index_problem: str | None = None
        self._files = {path.name: path for path in _STATIC.iterdir() if path.suffix in _TYPES}

    def application(self) -> web.Application:
        app = web.Application(middlewares=[guard.loopback_only])
        app.on_response_prepare.append(guard.add_headers)
        app.router.add_get("/api/status", self._status)
        app.router.add_get("/api/rows", self._rows)
        app.router.add_get("/api/rows/{row:[0-9]{1,18}}", self._row)
        app.router.add_get("/{name:[^/]*}", self._file)
        return app

    async def follow(self) -> None:
        """It outlasts faults: a folder can be deleted, and be back as a new run a moment later."""
        while True:
            try:
                while await off_loop(self._index.advance):
                    pass
                self._index_problem = None
            except run_folder.UNREADABLE as error:
                self._index_problem = f"cannot index the run: {error}"
            await asyncio.sleep(_FOLLOW_SECONDS)

    async def _status(self, _: web.Request) -> web.Response:
        def read() -> dict[str, Any]:
            # In this order, the index is never ahead of the count of rows.
            summary = self._index.summary() | {"problem": self._index_problem}
            return summary | run_folder.read_progress(self._folder)

        return await _answer(read)

    async def _rows(self, request: web.Request) -> web.Response:
        try:
            query = msgspec.convert(dict(request.query), Query, strict=False)
        except msgspec.ValidationError as error:
            raise web.HTTPBadRequest(text=str(error)) from None

        def read() -> dict[str, Any]:
            count, rows = self._index.find(query)
            return {"count": count, "rows": run_folder.read_listed(self._folder, rows, query.text)}

        return await _answer(read)

    async def _row(self, request: web.Request) -> web.Response:
        row = int(request.match_info["row"])
        return await _answer(lambda: run_folder.read_row(self._folder, row))

    async def _file(self, request: web.Request) -> web.Response:
        if not (path := self._files.get(request.match_info["name"] or "index.html")):
            raise web.HTTPNotFound
        body = await off_loop(path.read_bytes)
        return web.Response(body=body, content_type=_TYPES[path.suffix], charset="utf-8")


async def _answer(read: Callable[[], object]) -> web.Response:
    try:
        body = await off_loop(lambda: msgspec.json.encode(read()))
    except run_folder.UNREADABLE as error:
        raise web.HTTPServiceUnavailable(text=str(error)) from error
    return web.Response(body=body, content_type="application/json")
