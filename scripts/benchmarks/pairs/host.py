"""`loomwork serve --job` for many pairs at once, so that they share one copy of each model."""

import json
import sys
from functools import partial

from loomwork.orchestrator.hosting import hosting_for
from loomwork.orchestrator.pair import read_pair
from loomwork.orchestrator.settings.models import GeneratorSettings
from loomwork.servers.serve import serve

if __name__ == "__main__":
    roles = [GeneratorSettings(**each) for each in json.loads(sys.argv[1])]
    serve(
        hosting_for([(role, read_pair(role)) for role in roles], None), partial(print, flush=True)
    )
