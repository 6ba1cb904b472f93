"""The package's logger.

It writes through the standard `loomwork` logger and leaves structlog's global configuration to
the host program. Values are rendered with `repr`, so text from a row or a server cannot carry
control characters into a terminal.
"""

import logging
from collections.abc import Iterator
from contextlib import closing, contextmanager
from contextvars import ContextVar
from pathlib import Path

import structlog
from structlog.typing import EventDict, WrappedLogger

from loomwork.clients.errors import LoomworkError

logger = logging.getLogger("loomwork")
logger.setLevel(logger.level or logging.INFO)
LINE_FORMAT = logging.Formatter("%(asctime)s %(levelname)s %(message)s")

_log_file: ContextVar[Path | None] = ContextVar("log_file", default=None)
_render_values = structlog.processors.KeyValueRenderer()


def _render(wrapped: WrappedLogger, level: str, event: EventDict) -> str:
    message = event.pop("event")
    return f"{message} {_render_values(wrapped, level, event)}".rstrip()


log: structlog.stdlib.BoundLogger = structlog.wrap_logger(
    logger,
    processors=[structlog.stdlib.filter_by_level, _render],
    wrapper_class=structlog.stdlib.BoundLogger,
)


@contextmanager
def log_to(handler: logging.Handler) -> Iterator[None]:
    logger.addHandler(handler)
    try:
        with closing(handler):
            yield
    finally:
        logger.removeHandler(handler)


@contextmanager
def log_to_file(path: Path) -> Iterator[None]:
    """Append what this task and those that it starts log, and nothing from other runs."""
    handler = logging.FileHandler(path, encoding="utf-8")
    handler.setFormatter(LINE_FORMAT)
    handler.addFilter(lambda _: _log_file.get() == path)
    token = _log_file.set(path)
    try:
        with log_to(handler):
            yield
    except LoomworkError as error:
        handler.handle(logger.makeRecord(logger.name, logging.ERROR, "", 0, repr(error), (), None))
        handler.close()
        raise
    finally:
        _log_file.reset(token)
