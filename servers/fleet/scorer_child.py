"""The program that runs a Python scorer. It speaks JSON lines on the socket that is its stdout.

It gets the source and answers whether the function is async. After that it gets
`[number, prompt, response, row]` and answers `[number, score or the reason that there is none]`.
"""

import asyncio
import json
import os
import sys
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from pathlib import Path

from loomwork.clients.errors import JobError
from loomwork.servers.fleet.process import MISTAKE_MARK
from loomwork.servers.score_calls import PARAMETERS, call_plainly, is_async, outcome_of
from loomwork.servers.user_code import load_function, raised


def main() -> None:
    requests, replies = os.fdopen(os.dup(1), "rb"), os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # what the function prints goes to the log
    file, name, texts = json.loads(requests.readline())
    try:
        function = load_function(Path(file), name, texts, PARAMETERS)
    except JobError as error:
        sys.exit(f"{MISTAKE_MARK}{error}")
    print(json.dumps(is_async(function)), file=replies)

    def answer(number: int, result: Callable[[], object]) -> None:
        try:
            outcome = outcome_of(result())
        except BaseException as error:
            outcome = raised(error)
        print(json.dumps([number, outcome]), file=replies)

    async def answer_later(number: int, *arguments: object) -> None:
        result: Future[object] = Future()
        try:
            result.set_result(await function(*arguments))
        except BaseException as error:
            result.set_exception(error)
        answer(number, result.result)

    async def answer_together() -> None:
        async with asyncio.TaskGroup() as calls:
            while line := await asyncio.to_thread(requests.readline):
                calls.create_task(answer_later(*json.loads(line)))

    if is_async(function):
        asyncio.run(answer_together())
    else:
        for number, *arguments in map(json.loads, requests):
            answer(number, partial(call_plainly, function, arguments))


if __name__ == "__main__":
    main()
