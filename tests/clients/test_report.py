import pytest

from loomwork.clients.report import Report, parse_report

VLLM = b"""# HELP vllm:num_requests_running Number of requests in model execution batches.
vllm:num_requests_running{engine="0",model_name="m"} 3.0
vllm:num_requests_running{engine="1",model_name="m"} 4.0
vllm:num_requests_waiting{engine="0",model_name="m"} 2.0
vllm:num_requests_waiting_by_reason{engine="0",model_name="m",reason="capacity"} 9.0
vllm:generation_tokens_total{engine="0",model_name="m"} 1.5e+06
vllm:cache_config_info{block_size="16",engine="0",%b} 1.0
"""


@pytest.mark.parametrize(
    ("labels", "cache_tokens"),
    [
        (b'num_gpu_blocks="10",kv_cache_size_tokens="None"', 160),
        (b'num_gpu_blocks="10",kv_cache_size_tokens="90"', 90),
        (b'num_gpu_blocks="10",enable_prefix_caching="False"', None),
        (b'num_gpu_blocks="None"', None),
    ],
)
@pytest.mark.parametrize("name", ["m", "an adapter"])
def test_vllm_engines_add_up(labels, cache_tokens, name):
    assert parse_report(VLLM % labels, name) == Report(1.5e6, 7, 2, cache_tokens, 16)


def test_sglang_ranks_of_one_engine_do_not_add_up():
    lines = [
        f'sglang:{name}{{model_name="m",dp_rank="{dp}",tp_rank="{tp}"}} {value}'
        for name, value in (("num_queue_reqs", 1), ("max_total_num_tokens", 500))
        for dp in (0, 1)
        for tp in (0, 1)
    ]
    assert parse_report("\n".join(lines).encode(), "m") == Report(0, 0, 2, 1000, 1)


def test_another_model_on_the_server_is_left_out():
    page = b"""vllm:num_requests_waiting{model_name="a"} 1
vllm:num_requests_waiting{model_name="b"} 5"""
    assert parse_report(page, "b").num_waiting == 5


@pytest.mark.parametrize("page", [b"", b"<html>\xff", b"vllm:num_requests_waiting{ nonsense"])
def test_an_unknown_page_is_no_report(page):
    assert parse_report(page, "m") is None
