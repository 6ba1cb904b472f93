"""What a dataset lacks, or has twice, for reasons that no filter counts."""

from collections import Counter
from collections.abc import Iterator, Sequence

from loomwork.clients.text import counted
from loomwork.orchestrator.exports.runs import Run
from loomwork.orchestrator.shards import Shard


def gaps_in(runs: Sequence[Run]) -> Iterator[str]:
    """No folder is named, since these go into the card."""
    states = Counter(run.status["state"] for run in runs)
    if states["running"]:
        yield "a run is still going"
    if states["stopped"]:
        yield f"{counted(states['stopped'], 'run')} stopped early; resume for the rest"
    shards = Counter(Shard.parse(run.job.input.shard) for run in runs)
    for total in sorted({shard.num_shards for shard in shards} - {1}):
        if (found := sum(shard.num_shards == total for shard in shards)) < total:
            yield f"this has only {found:,} of {total:,} shards"
    for shard, count in shards.items():
        if count > 1 and shard.num_shards > 1:
            yield f"{count} folders hold the shard {shard}"
