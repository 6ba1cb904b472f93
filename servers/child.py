"""The program that a run starts as its local process. Its arguments are JSON and a port."""

import json
import logging
import sys

from loomwork.clients.errors import JobError
from loomwork.orchestrator.settings.models import LoadSettings
from loomwork.servers.fleet.process import MISTAKE_MARK
from loomwork.servers.serve import serve


def main() -> None:
    logging.basicConfig(format="%(asctime)s %(message)s")
    settings, cache_gib = json.loads(sys.argv[1])
    models = {name: LoadSettings(**each) for name, each in settings.items()}
    try:
        serve(models, cache_gib, print, port=int(sys.argv[2]))
    except JobError as error:
        sys.exit(f"{MISTAKE_MARK}{error}")


if __name__ == "__main__":
    main()
