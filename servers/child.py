"""The program that a run starts as its local process.

It takes its settings as one JSON argument and reports in JSON lines, with `url` or `error`.
It lives only as long as its standard input is open, so it ends however its parent does.
"""

import json
import logging
import os
import sys
import threading


def _exit_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)
    os._exit(0)


def main() -> None:
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    # Libraries may print, so the reply gets the real stdout to itself.
    reply = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)

    from loomwork.clients.errors import JobError
    from loomwork.orchestrator.settings.models import LoadSettings
    from loomwork.servers.serve import serve

    logging.basicConfig(format="%(asctime)s %(message)s")
    settings, cache_gib = json.loads(sys.argv[1])
    models = {name: LoadSettings(**each) for name, each in settings.items()}
    try:
        serve(models, cache_gib, lambda url: print(json.dumps({"url": url}), file=reply))
    except JobError as error:
        print(json.dumps({"error": str(error)}), file=reply)


if __name__ == "__main__":
    main()
