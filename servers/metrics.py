"""The engines' counters in Prometheus' text format, under the names that vLLM uses."""

from collections.abc import Callable, Iterator, Mapping

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from loomwork.servers.engine.core import Engine

_Table = dict[str, tuple[str, Callable[[Engine], float]]]

_GAUGES: _Table = {
    "num_requests_running": ("Sequences in the batch.", lambda e: len(e.backend.load.running)),
    "num_requests_waiting": ("Sequences waiting for room.", lambda e: len(e.backend.load.waiting)),
    "kv_cache_usage_perc": (
        "Share of the cache that running sequences hold, from 0 to 1.",
        lambda e: e.backend.load.cache_usage,
    ),
}
_COUNTERS: _Table = {
    "prefix_cache_queries": ("Prompt tokens.", lambda e: e.backend.load.num_prompt_tokens),
    "prefix_cache_hits": (
        "Prompt tokens that were cached, or shared with another request.",
        lambda e: e.backend.load.num_shared_prompt_tokens,
    ),
    "generation_tokens": ("Tokens sampled.", lambda e: e.num_generated_tokens),
}


class EngineCollector(Collector):
    def __init__(self, engines: Mapping[str, Engine]) -> None:
        self._engines = engines

    def collect(self) -> Iterator[Metric]:
        for kind, table in ((GaugeMetricFamily, _GAUGES), (CounterMetricFamily, _COUNTERS)):
            for name, (meaning, read) in table.items():
                family = kind(f"vllm:{name}", meaning, labels=["model_name"])
                for model, engine in self._engines.items():
                    family.add_metric([model], read(engine))
                yield family
        labels = ["model_name", "kv_cache_size_tokens"]
        info = GaugeMetricFamily("vllm:cache_config_info", "The prefix cache.", labels=labels)
        for model, engine in self._engines.items():
            if engine.is_on_the_trie:
                info.add_metric([model, str(engine.backend.num_slots)], 1)
        yield info
