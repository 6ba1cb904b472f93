"""Serves a run's progress, spending and servers to Prometheus."""

from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager

from aiohttp import web
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, CollectorRegistry, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from loomwork.clients.errors import JobError
from loomwork.clients.log import log
from loomwork.orchestrator.progress import Progress
from loomwork.orchestrator.scheduler import Scheduler
from loomwork.orchestrator.scheduler.placement import Lane
from loomwork.orchestrator.settings.operation import MetricsSettings
from loomwork.orchestrator.spending import Spending

_SERVER_GAUGES: dict[str, tuple[str, Callable[[Lane], float]]] = {
    "up": ("1 while it is given work.", lambda lane: lane.replica.is_up),
    "searches": ("Searches that are on it.", lambda lane: len(lane.seats)),
    "in_flight": ("Sequences sent to it.", lambda lane: lane.replica.window.num_in_flight),
    "in_flight_limit": ("The present limit on those.", lambda lane: int(lane.replica.window.limit)),
    "cache_held_tokens": ("Cache kept for its searches.", lambda lane: round(lane.num_held_tokens)),
    "sequences_per_second": ("What it has lately delivered.", lambda lane: lane.replica.rate),
}


@asynccontextmanager
async def serving_metrics(settings: MetricsSettings, progress: Progress) -> AsyncIterator[None]:
    registry = CollectorRegistry()
    registry.register(_RunCollector(progress))

    async def page(_: web.Request) -> web.Response:
        headers = {"Content-Type": CONTENT_TYPE_PLAIN_0_0_4}
        return web.Response(body=generate_latest(registry), headers=headers)

    app = web.Application()
    app.router.add_get("/metrics", page)
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.1)
    await runner.setup()
    try:
        try:
            await web.TCPSite(runner, settings.host, settings.port).start()
        except (OSError, UnicodeError) as error:
            where = f"port {settings.port} of {settings.host}"
            raise JobError(f"cannot serve metrics on {where}: {error}") from error
        log.info("serving /metrics", host=settings.host, port=runner.addresses[0][1])
        yield
    finally:
        await runner.cleanup()


class _RunCollector(Collector):
    def __init__(self, progress: Progress) -> None:
        self._progress = progress

    def collect(self) -> Iterator[Metric]:
        progress = self._progress
        rows = GaugeMetricFamily("loomwork_rows", "Finished rows in the folder.", labels=["status"])
        for status in ("ok", "rejected", "failed"):
            rows.add_metric([status], progress.statuses[status])
        yield rows
        if progress.total_rows is not None:
            yield GaugeMetricFamily("loomwork_input_rows", "All the rows.", progress.total_rows)
        yield CounterMetricFamily("loomwork_nodes", "Nodes generated.", progress.num_nodes)
        if progress.spending:
            yield from _spending_metrics(progress.spending)
        if progress.scheduler:
            yield from _server_metrics(progress.scheduler)


def _spending_metrics(spending: Spending) -> Iterator[Metric]:
    tokens = CounterMetricFamily("loomwork_tokens", "Tokens spent.", labels=["model", "kind"])
    cost = CounterMetricFamily("loomwork_cost", "What they cost.", labels=["model"])
    for name, spent in spending.totals().items():
        tokens.add_metric([name, "prompt"], spent.prompt_tokens)
        tokens.add_metric([name, "generated"], spent.generated_tokens)
        if spent.cost is not None:
            cost.add_metric([name], spent.cost)
    yield from (tokens, cost)


def _server_metrics(scheduler: Scheduler) -> Iterator[Metric]:
    # Two roles may have one model, on lists of servers that overlap. A series must be there once.
    lanes = {
        (model.name, lane.replica.client.transport.url): lane
        for model, fleet in scheduler.fleets.items()
        for lane in fleet.lanes
    }
    for name, (meaning, read) in _SERVER_GAUGES.items():
        family = GaugeMetricFamily(f"loomwork_server_{name}", meaning, labels=["model", "server"])
        for labels, lane in lanes.items():
            family.add_metric(labels, read(lane))
        yield family
