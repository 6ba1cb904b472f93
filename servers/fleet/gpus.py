"""Shares out this machine's GPUs."""

import asyncio
import os
import shutil
from asyncio.subprocess import DEVNULL, PIPE
from collections.abc import Sequence

from loomwork.clients.errors import JobError
from loomwork.servers.fleet.site import Slot


async def deal_gpus(slots: Sequence[Slot]) -> dict[str, list[str]]:
    """Each process's own devices. A lone local process is left with all that it can see."""
    if [slot.gpus for slot in slots if slot.is_server or slot.gpus] in ([], [None]):
        return {}
    free = await visible_gpus()
    counts = count_gpus(slots, len(free))
    return {name: [free.pop(0) for _ in range(count)] for name, count in counts.items()}


def count_gpus(slots: Sequence[Slot], num_gpus: int) -> dict[str, int]:
    """For each process. Those that name no number share what the others leave."""
    num_open = sum(slot.gpus is None for slot in slots)
    num_left = num_gpus - sum(slot.gpus or 0 for slot in slots)
    share = max(1, num_left // num_open) if num_gpus and num_open else 0
    counts = {slot.name: share if slot.gpus is None else slot.gpus for slot in slots}
    if (total := sum(counts.values())) > num_gpus:
        wants = ", ".join(f"{count} for {name}" for name, count in counts.items() if count)
        raise JobError(
            f"too few GPUs: this machine shows {num_gpus} and the job needs {total} ({wants}). "
            "Ask for fewer, or run on the CPU with launch.gpus = 0 or local.gpus = 0"
        )
    return counts


async def visible_gpus() -> list[str]:
    if (listed := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        names = [name.strip() for name in listed.split(",")] + [""]
        # CUDA ignores all from the first entry that is not a device.
        end = next(i for i, name in enumerate(names) if not name or name.startswith("-"))
        return list(dict.fromkeys(names[:end]))
    if shutil.which("nvidia-smi") is None:
        return []
    probe = await asyncio.create_subprocess_exec("nvidia-smi", "-L", stdout=PIPE, stderr=DEVNULL)
    listing, _ = await probe.communicate()
    return [str(i) for i in range(sum(line.startswith(b"GPU ") for line in listing.splitlines()))]
