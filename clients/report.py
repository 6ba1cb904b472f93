"""What a server's /metrics say of its load and its cache, in vLLM's or SGLang's names."""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

from prometheus_client.parser import text_string_to_metric_families

_CACHE_INFO = "vllm:cache_config_info"
_MEANINGS = {
    "vllm:num_requests_running": "running",
    "vllm:num_requests_waiting": "waiting",
    "vllm:generation_tokens_total": "generated",
    _CACHE_INFO: "cache",
    "sglang:num_running_reqs": "running",
    "sglang:num_queue_reqs": "waiting",
    "sglang:generation_tokens_total": "generated",
    "sglang:max_total_num_tokens": "cache",
}
# A page has hundreds of histogram lines, and parsing them all would cost a fleet's driver a core.
_WANTED_LINE = re.compile(rb"\n((?:%b)[ {].*)" % "|".join(_MEANINGS).encode())


@dataclass(frozen=True)
class Report:
    num_generated_tokens: float
    num_running: float
    num_waiting: float | None
    cache_tokens: float | None  # None too if prefixes are not cached, so that none need to fit
    block_tokens: int


def parse_report(page: bytes, model: str) -> Report | None:
    """None if the page has nothing that we know."""
    try:
        families = text_string_to_metric_families(
            b"\n".join(_WANTED_LINE.findall(b"\n" + page)).decode()
        )
        samples = [sample for family in families for sample in family.samples]
        # One server may host several models. A LoRA adapter is counted under its base's name.
        if any(sample.labels.get("model_name") == model for sample in samples):
            samples = [s for s in samples if s.labels.get("model_name", model) == model]
        values: dict[str, dict[str | None, float]] = defaultdict(dict)
        block_tokens = 1
        for name, labels, value, *_ in samples:
            if name == _CACHE_INFO:
                value, block_tokens = _cache_size(labels)
            # Data-parallel engines add up. The tensor-parallel ranks of one repeat each other.
            engines = values[_MEANINGS[name]]
            engine = labels.get("engine", labels.get("dp_rank"))
            engines[engine] = max(value, engines.get(engine, 0))
    except ValueError:
        return None
    total = {meaning: sum(engines.values()) for meaning, engines in values.items()}
    if not total:
        return None
    return Report(
        total.get("generated", 0),
        total.get("running", 0),
        total.get("waiting"),
        total.get("cache") or None,
        block_tokens,
    )


def _cache_size(labels: Mapping[str, str]) -> tuple[int, int]:
    """The tokens in the cache and in one block. vLLM writes "None" for what it does not know."""
    numbers = {name: int(text) for name, text in labels.items() if text.isdecimal()}
    block_tokens = numbers.get("block_size", 1)
    if labels.get("enable_prefix_caching") == "False":
        return 0, block_tokens
    in_blocks = numbers.get("num_gpu_blocks", 0) * block_tokens  # wrong for hybrid models
    return numbers.get("kv_cache_size_tokens", in_blocks), block_tokens
