"""What an HTTP failure means for a run."""

import math
import time
from collections.abc import Mapping
from contextlib import suppress
from email.utils import mktime_tz, parsedate_tz

from loomwork.clients.errors import (
    BadReply,
    LoomworkError,
    Missing,
    Overloaded,
    Refused,
    RequestRejected,
    RunStopped,
    ServerDown,
    ServerError,
    Throttled,
)


def failure(message: str, status: int, content: bytes, headers: Mapping[str, str]) -> LoomworkError:
    # OpenAI's 429 for one request that is above a whole minute's allowance: waiting cannot help.
    if status in (400, 413, 422) or (status == 429 and b"Request too large" in content):
        return RequestRejected(message)
    if status == 402 or (status == 429 and b"insufficient_quota" in content):
        return RunStopped(message)
    if status in (429, 503, 529):
        return (Throttled if status == 429 else Overloaded)(message, retry_after_seconds(headers))
    if status in (408, 502, 504):
        return ServerDown(message)
    if status in (401, 403):
        hint = "Set `api_key_env` or `api_key_file`. LOOMWORK_API_KEY is for a job's first server"
        return Refused(f"{message}. {hint}")
    if status < 500:
        return Missing(message) if status == 404 else Refused(message)
    return BadReply(message) if status == 501 else ServerError(message)


def retry_after_seconds(headers: Mapping[str, str]) -> float:
    """0 if the server does not say, or says nonsense."""
    for name, per_second in (("retry-after-ms", 1000), ("retry-after", 1)):
        with suppress(KeyError, ValueError):
            if 0 <= (seconds := float(headers[name]) / per_second) < math.inf:
                return seconds
    with suppress(ValueError, OverflowError):
        if date := parsedate_tz(headers.get("retry-after", "")):
            return max(0.0, mktime_tz(date) - time.time())
    return 0.0
