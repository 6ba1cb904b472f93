"""What only a GPU has. Where there is one, the engine's other tests run on it too."""

import random

import pytest
import torch

from loomwork.servers.engine import hardware
from loomwork.servers.engine.sampler import Odds, draw
from tests.support.engines import (
    check_a_tree_workload,
    check_sequences,
    generate,
    load_one,
    plain_forward,
)
from tests.support.tiny_models import save_tiny

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")

TOLERANCES = {"float32": 1e-3, "float16": 0.04, "bfloat16": 0.3}


def heads(num_queries, num_keys, size):
    shape = {"num_attention_heads": num_queries, "num_key_value_heads": num_keys, "head_dim": size}
    return shape | {"hidden_size": 8 * num_queries, "initializer_range": (8 * num_queries) ** -0.5}


def random_tokens(count, seed=0):
    return random.Random(seed).choices(range(10, 300), k=count)


@pytest.fixture
def replays(monkeypatch):
    calls, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda self: calls.append(replay(self)))
    return calls


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize(
    ("architecture", "shape"),
    [
        ("llama", (32, 8, 128)),
        ("mistral", (8, 8, 64)),
        ("qwen2", (14, 2, 64)),
        ("qwen3", (12, 1, 80)),
        ("gemma2", (8, 4, 256)),
    ],
    ids=str,
)
def test_heads_of_real_sizes_in_every_dtype(tmp_path, architecture, shape, dtype):
    model = save_tiny(tmp_path, architecture, **heads(*shape))
    engine = load_one(tmp_path, 0.1, dtype=dtype)
    assert engine.backend._runner
    for cache in engine.backend._caches:
        cache.data.fill_(torch.nan)
    check_a_tree_workload(engine, plain_forward(model), TOLERANCES[dtype])


@pytest.mark.parametrize("dtype", TOLERANCES)
def test_a_gpu_on_which_triton_fails_takes_the_path_of_a_cpu(tmp_path, monkeypatch, dtype):
    def fail(*_):
        raise RuntimeError("Failed to find C compiler")

    monkeypatch.setattr("loomwork.servers.engine.cuda.pointwise.gate_", fail)
    monkeypatch.setattr(hardware, "_can_run_kernels", hardware._can_run_kernels.__wrapped__)
    model = save_tiny(tmp_path, "qwen2", **heads(14, 2, 64))
    engine = load_one(tmp_path, dtype=dtype)
    assert not engine.backend._runner
    check_a_tree_workload(engine, plain_forward(model), TOLERANCES[dtype])


@pytest.mark.parametrize("window", [None, 700])
def test_a_long_prompt_with_few_sequences_and_with_many(tmp_path, replays, window):
    model = save_tiny(tmp_path, "mistral", max_position_embeddings=8192, sliding_window=window)
    engine, prompt = load_one(tmp_path), random_tokens(4500)
    few = generate(engine, [prompt], n=2)
    many = generate(engine, [prompt + random_tokens(i, i) for i in range(100)], n=3)
    check_sequences(few + many[::60], plain_forward(model), 5e-3)
    assert replays


def test_a_tree_too_deep_for_a_graph(tmp_path, replays):
    model = save_tiny(tmp_path, "llama", max_position_embeddings=2048)
    engine, trunk = load_one(tmp_path), random_tokens(1600)
    prompts = [trunk[:end] for end in range(40, 1600, 40)] + [[*trunk, i] for i in range(200)]
    sequences = generate(engine, prompts)
    check_sequences(sequences[::20], plain_forward(model), 5e-3)
    assert not replays


def test_a_rotation_that_no_graph_can_hold(tmp_path, replays):
    model = save_tiny(tmp_path, "llama", rope_parameters={"rope_type": "dynamic", "factor": 2.0})
    check_a_tree_workload(load_one(tmp_path), plain_forward(model))
    assert not replays


def test_a_cache_with_more_elements_than_32_bits_count(tmp_path):
    model = save_tiny(tmp_path, "llama", **heads(32, 8, 128), num_hidden_layers=1)
    engine = load_one(tmp_path, 4.5, dtype="float16")
    engine.backend._batcher.trie._free.reverse()  # so that the last slots are taken first
    check_a_tree_workload(engine, plain_forward(model), TOLERANCES["float16"])


def test_steps_shrink_when_the_gpu_is_really_full(tmp_path, caplog):
    shape = {"intermediate_size": 2**16, "initializer_range": 0.02}
    model, prompts = (
        save_tiny(tmp_path, "llama", **shape),
        [random_tokens(400, i) for i in range(9)],
    )
    engine = load_one(tmp_path)
    torch.cuda.empty_cache()
    limit = (torch.cuda.memory_reserved() + 2**28) / torch.cuda.mem_get_info()[1]
    torch.cuda.set_per_process_memory_fraction(limit)
    try:
        sequences = generate(engine, prompts)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert "out of memory" in caplog.text
    check_sequences(sequences[::4], plain_forward(model))


def test_a_token_of_probability_zero_is_never_drawn():
    """A GPU's running sums are rounded in no fixed order, so they can rise at a zero."""
    torch.manual_seed(0)
    logits = torch.randn(256, 50_000, device="cuda")
    probabilities = logits.masked_fill(torch.rand_like(logits) > 0.01, -torch.inf).softmax(-1)
    token_ids = torch.arange(50_000, device="cuda").expand_as(logits)
    drawn = draw(Odds(probabilities, token_ids), [0.0] * 256)
    assert probabilities.gather(1, drawn[:, None]).all()
