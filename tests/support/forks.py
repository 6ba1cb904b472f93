"""Starts the command in a few milliseconds, from a process that has imported it already."""

import asyncio
import multiprocessing
import os
import resource
import sys

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["loomwork.cli", "loomwork.terminal.run", __name__])


def start(arguments, log, max_file_bytes=None):
    process = _context.Process(target=_main, args=(list(map(str, arguments)), log, max_file_bytes))
    process.start()
    return process


async def status_of(process):
    await asyncio.to_thread(process.join, 180)
    assert process.exitcode is not None, "it hangs"
    return process.exitcode


def _main(arguments, log, max_file_bytes):
    from loomwork.cli import main

    os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_TRUNC), 2)
    if max_file_bytes:
        resource.setrlimit(resource.RLIMIT_FSIZE, (max_file_bytes, max_file_bytes))
    sys.argv[1:] = arguments
    main()
