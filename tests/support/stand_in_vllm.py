"""A stand-in for the `vllm` command: the toy server, with an engine process and faults.

Each start is noted in the folder given as --notes. While that holds a file named `hold`,
every step after a row's first waits.
"""

import argparse
import asyncio
import json
import os
import subprocess
import sys
from pathlib import Path

import aiohttp
from aiohttp import web
from toy_server import ToyServer

FIRST_STEP_TOKENS = 8  # more than any prompt of the tests, and fewer than one with a step


async def serve(options):
    async def answer(request):
        if request.path == "/health":
            (options.notes / "asked").touch()
            return web.Response(status=503 if options.never_ready else 200)
        if request.path == "/metrics" and (options.notes / f"wedged-{os.getpid()}").exists():
            return web.Response(text="vllm:num_requests_running 1\n")
        if os.environ.get("VLLM_API_KEY") or options.api_key:
            raise web.HTTPUnauthorized
        body = await request.read()
        if request.path == "/v1/completions":
            asked = json.loads(body)
            is_late = asked["max_tokens"] > 1 and max(map(len, asked["prompt"])) > FIRST_STEP_TOKENS
            if options.crash:
                os._exit(1)
            try:
                while is_late and (options.notes / "hold").exists():
                    (options.notes / f"held-{os.getpid()}").touch()
                    await asyncio.sleep(0.05)
            except asyncio.CancelledError:
                (options.notes / "abandoned").touch()
                raise
        async with session.request(request.method, toy.url + request.path, data=body) as reply:
            return web.Response(status=reply.status, body=await reply.read())

    async with ToyServer().running() as toy, aiohttp.ClientSession() as session:
        runner = web.ServerRunner(web.Server(answer, handler_cancellation=True))
        await runner.setup()
        await web.TCPSite(runner, options.host, options.port).start()
        await asyncio.Event().wait()


def main():
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("--notes", type=Path)
    parser.add_argument("--host")
    parser.add_argument("--port", type=int)
    parser.add_argument("--api-key")
    for fault in ("--fail", "--crash", "--never-ready"):
        parser.add_argument(fault, action="store_true")
    options, _ = parser.parse_known_args()
    engine = subprocess.Popen(["sh", "-c", "trap '' TERM; exec sleep 600"])
    note = {"pid": os.getpid(), "parent": os.getppid(), "engine": engine.pid, "argv": sys.argv[1:]}
    with (options.notes / "starts.jsonl").open("a") as starts:
        starts.write(json.dumps(note | {"env": dict(os.environ)}) + "\n")
    print("stand-in started with", sys.argv[1:], flush=True)
    if options.fail:
        print("ValueError: the weights do not fit", *["a line of traceback"] * 50, sep="\n")
        sys.exit("RuntimeError: see the root cause above")
    asyncio.run(serve(options))


if __name__ == "__main__":
    main()
