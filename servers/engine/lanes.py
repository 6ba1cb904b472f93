"""Runs the slices of one step side by side, each on one core.

A small model's operations are too short to share among cores: those wait for each other at every
one, and for Python in between. A lane takes a slice of the tokens through all layers instead.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import cache

import torch


class Relay:
    """A lane's tokens attend to those of earlier lanes, and never to those of later ones."""

    def __init__(self, earlier: "Relay | None", num_layers: int) -> None:
        self._earlier = earlier
        self._written: list[Future[None]] = [Future() for _ in range(num_layers)]

    def pass_on(self, layer: int) -> None:
        """Call it once this lane has written a layer's keys. Returns once all earlier ones have."""
        if self._earlier:
            self._earlier._written[layer].result()
        self._written[layer].set_result(None)

    def fail(self, error: BaseException) -> None:
        for written in self._written:
            if not written.done():
                written.set_exception(error)


def run_in_lanes[S, T](
    compute: Callable[[S, Relay], T], slices: Sequence[S], num_layers: int
) -> list[T]:
    """A lone slice runs on this thread, with all cores for each operation."""

    @torch.inference_mode()
    def run(work: S, relay: Relay) -> T:
        try:
            return compute(work, relay)
        except BaseException as error:
            relay.fail(error)
            raise

    if len(slices) == 1:
        return [compute(slices[0], Relay(None, num_layers))]
    relay, lanes = None, []
    for number, work in enumerate(slices):
        relay = Relay(relay, num_layers)
        lanes.append(_thread(number).submit(run, work, relay))
    wait(lanes)  # even after a failure, since the others are still writing to the cache
    return [lane.result() for lane in lanes]


@cache
def _thread(number: int) -> ThreadPoolExecutor:
    # The number of threads is set for each thread, as is oneDNN's store of compiled kernels.
    return ThreadPoolExecutor(1, f"lane {number}", torch.set_num_threads, (1,))
