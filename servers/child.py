"""The program that a run starts as its local process. It gets a `Hosting` as JSON, and a port."""

import logging
import os
import sys

from pydantic import TypeAdapter

from loomwork.clients.errors import JobError
from loomwork.orchestrator.hosting import Hosting
from loomwork.servers.fleet.process import INPUT_VARIABLE, MISTAKE_MARK
from loomwork.servers.serve import serve


def main() -> None:
    logging.basicConfig(format="%(asctime)s %(message)s")
    with os.fdopen(int(os.environ.pop(INPUT_VARIABLE)), "rb") as file:
        hosting = TypeAdapter(Hosting).validate_json(file.read())
    try:
        serve(hosting, print, port=int(sys.argv[1]))
    except JobError as error:
        sys.exit(f"{MISTAKE_MARK}{error}")


if __name__ == "__main__":
    main()
