"""The Ray actor that holds one `Process`, and the driver's stand-in for that process."""

import asyncio
import os
import pickle
import sys
import tempfile
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError

from loomwork.clients.errors import JobError
from loomwork.servers.fleet.process import Ended


@cache
def own_source() -> dict[str, bytes]:
    """Loomwork's files, so that a node runs the driver's version and need not have any."""
    package = Path(__file__).parents[2]
    folders = (Path(folder) for folder, _, _ in os.walk(package, followlinks=True))
    files = (file for folder in folders for file in folder.glob("*.py"))
    return {str(file.relative_to(package.parent)): file.read_bytes() for file in files}


def actor_class() -> Any:
    # A class made in a function travels by value. It must use nothing of Loomwork's by name.
    class LoomworkHost:
        def __init__(self, files: dict[str, bytes]) -> None:
            self._folder = tempfile.TemporaryDirectory(prefix="loomwork-")
            for name, content in files.items():
                (path := Path(self._folder.name, name)).parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(content)
            sys.path.insert(0, self._folder.name)
            paths = [self._folder.name, os.environ.get("PYTHONPATH")]
            os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))

        async def open(self, build: bytes) -> None:
            self._process = pickle.loads(build)()

        async def call(self, method: str, *arguments: object) -> object:
            return await getattr(self._process, method)(*arguments)

        async def close(self) -> None:
            with self._folder:
                await self._process.stop()

        async def is_placed(self) -> bool:
            return True

    return ray.remote(LoomworkHost)


class RemoteProcess:
    """Has the coroutines of the process in the actor. Cancelling one cancels it there."""

    def __init__(self, actor: Any) -> None:
        self._actor = actor

    def __getattr__(self, method: str) -> Any:
        return partial(ask, self._actor.call, method)


async def ask(method: Any, *arguments: object) -> Any:
    reply = method.remote(*arguments)
    try:
        return await reply
    except asyncio.CancelledError:
        with suppress(RayError, ValueError):  # the actor may have gone
            ray.cancel(reply)
        raise
    except RayTaskError as error:
        if isinstance(error.cause, Ended | JobError):
            raise error.cause from None
        if isinstance(error.cause, ImportError):
            raise JobError(f"a Ray node lacks one of Loomwork's packages: {error.cause}") from None
        raise Ended(f"failed on its Ray node ({error.cause!r})") from None
    except RayError as error:
        raise Ended(f"lost its Ray worker ({type(error).__name__})") from None
