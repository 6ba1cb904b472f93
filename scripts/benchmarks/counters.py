"""What servers have computed, by their own counters."""

import urllib.request
from typing import NamedTuple

from prometheus_client.parser import text_string_to_metric_families


class Prefill(NamedTuple):
    num_asked: float = 0
    num_cached: float = 0

    @property
    def num_computed(self) -> float:
        return self.num_asked - self.num_cached

    def since(self, before: "Prefill") -> "Prefill":
        return Prefill(self.num_asked - before.num_asked, self.num_cached - before.num_cached)


def read_prefill(*urls: str) -> Prefill:
    samples = []
    for url in urls:
        with urllib.request.urlopen(f"{url}/metrics") as response:
            families = text_string_to_metric_families(response.read().decode())
        samples += [sample for family in families for sample in family.samples]
    names = "vllm:prefix_cache_queries_total", "vllm:prefix_cache_hits_total"
    return Prefill(*(sum(each.value for each in samples if each.name == name) for name in names))
