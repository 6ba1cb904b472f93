"""The engine against a plain transformers forward pass."""

import random
from dataclasses import replace

import pytest
import torch

from loomwork import JobError
from loomwork.clients.wire import CompletionRequest
from loomwork.servers.completions import to_sequences
from loomwork.servers.engine.core import Engine, load_engines
from loomwork.servers.engine.hardware import detect
from loomwork.servers.engine.loading import ARCHITECTURES, load
from loomwork.servers.engine.sequence import Distribution, Sequence
from loomwork.servers.engine.text import TextStream
from tests.support.helpers import MODEL
from tests.support.tiny_models import save_tiny, sentencepiece_tokenizer

GROUPED = {"num_key_value_heads": 2, "intermediate_size": 48}
WINDOWED = GROUPED | {"sliding_window": 20}
MIXED = WINDOWED | {"head_dim": 16, "layer_types": ["sliding_attention", "full_attention"]}
SHAPES = {
    "gemma": GROUPED | {"head_dim": 16},
    "gemma2": MIXED | {"attn_logit_softcapping": 1.0},
    "gemma3_text": MIXED,
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
    "gpt_neox": {"intermediate_size": 48},
    "llama": GROUPED,
    "mistral": WINDOWED,
    "phi": GROUPED,
    "phi3": WINDOWED,
    "qwen2": MIXED | {"use_sliding_window": True},
    "qwen3": MIXED | {"use_sliding_window": True},
}


def generate(engine, prompts, n=1, max_tokens=6, seed=None):
    sequences = [
        Sequence(
            prompt,
            max_tokens,
            TextStream(engine.tokenizer.backend_tokenizer, prompt),
            Distribution(temperature=1.5, top_k=40),
            min_tokens=max_tokens,
            named_token_ids=(5, 6),
            uniform=random.Random(seed).random,
        )
        for prompt in prompts
        for _ in range(n)
    ]
    for sequence in sequences:
        engine.batcher.add(sequence)
    while engine.has_work:
        engine.step()
    return sequences


def check_a_tree_workload(engine, reference, tolerance=1e-3):
    """Siblings, then their children and ragged questions about them, partly from the cache."""
    rng = random.Random(0)
    shared = rng.choices(range(10, 300), k=40)
    prompts = [shared + rng.choices(range(10, 300), k=size) for size in (0, 3, 150)] + [[7]]
    first = generate(engine, prompts, n=3)
    texts = [sequence.prompt + sequence.output for sequence in first[::4]]
    second = generate(engine, [text + [9] * size for text in texts for size in (0, 4)] + prompts)
    for sequence in first + second:
        rows = reference(sequence.prompt + sequence.output)[len(sequence.prompt) - 1 : -1]
        for row, pick in zip(rows, sequence.picks, strict=True):
            assert pick.logprob == pytest.approx(row[pick.token_id].item(), abs=tolerance)
            assert pick.others == pytest.approx({5: row[5].item(), 6: row[6].item()}, abs=tolerance)


def load_tiny(folder, dtype="float32", cache_gib=0.01):
    return load_engines({str(folder): dtype}, cache_gib)[str(folder)]


def plain_forward(model):
    return torch.inference_mode()(lambda ids: model(torch.tensor([ids])).logits[0].log_softmax(-1))


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_every_architecture_matches_a_plain_forward_pass(tmp_path, architecture):
    model = save_tiny(tmp_path, architecture, **SHAPES[architecture])
    check_a_tree_workload(load_tiny(tmp_path), plain_forward(model))


def test_bfloat16_with_packed_weights_matches_within_its_rounding(tmp_path):
    model = save_tiny(tmp_path, "gpt_neox", **SHAPES["gpt_neox"])
    check_a_tree_workload(load_tiny(tmp_path, "bfloat16"), plain_forward(model), tolerance=0.3)


@pytest.fixture(scope="module")
def real():
    return load(MODEL, "float32", detect())


@pytest.mark.parametrize(("num_slots", "step_tokens"), [(2000, 1024), (240, 16)])
def test_a_real_model_matches_whatever_the_chunking_and_eviction(
    real, reference, num_slots, step_tokens
):
    hardware = replace(detect(), max_step_tokens=step_tokens, max_sequences=step_tokens)
    slot_bytes = 30 * 2 * 3 * 64 * 4
    check_a_tree_workload(Engine(*real, hardware, num_slots * slot_bytes), reference)


def test_a_seeded_sequence_is_the_same_alone_and_in_a_batch(real):
    prompt = [6403, 1980, 253, 655]
    [alone] = generate(Engine(*real, detect(), 2**24), [prompt], seed=1)
    crowd = generate(Engine(*real, detect(), 2**24), [[9] * 50, prompt, [*prompt, 4]], seed=1)
    assert crowd[1].output == alone.output


def test_what_the_engine_would_compute_wrongly_is_refused(tmp_path):
    save_tiny(tmp_path / "bloom", "bloom")
    with pytest.raises(JobError, match="a bloom model"):
        load_tiny(tmp_path / "bloom")
    save_tiny(tmp_path, "llama", **GROUPED).model.save_pretrained(tmp_path)
    with pytest.raises(JobError, match="no weights for lm_head"):
        load_tiny(tmp_path)
    (tmp_path / "model.safetensors").write_bytes(b"cut off")
    with pytest.raises(JobError, match="cannot load"):
        load_tiny(tmp_path)


def test_the_context_ends_where_longrope_would_switch(tmp_path):
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [4.0] * 4}
    save_tiny(
        tmp_path, "phi3", rope_parameters=rope, original_max_position_embeddings=64, **GROUPED
    )
    assert load_tiny(tmp_path).context_tokens == 64


def test_truncation_and_padding_saved_with_a_tokenizer_are_ignored(tmp_path):
    tokenizer = sentencepiece_tokenizer()
    tokenizer.backend_tokenizer.enable_truncation(4)
    tokenizer.backend_tokenizer.enable_padding()
    save_tiny(tmp_path, "gpt2", tokenizer, eos_token_id=50256)
    engine = load_tiny(tmp_path)
    request = CompletionRequest(["b", "bcdefgh"], add_special_tokens=False)
    assert [len(sequence.prompt) for sequence in to_sequences(request, engine)] == [2, 8]
    assert len(generate(engine, [[5]])[0].picks) == 6  # with an EOS id outside the vocabulary


def test_nan_is_never_served(tmp_path):
    model = save_tiny(tmp_path, "llama", **GROUPED)
    model.model.embed_tokens.weight.data[9] = 1e6
    model.save_pretrained(tmp_path)
    with pytest.raises(JobError, match=r"NaN on \w+, float16"):
        generate(load_tiny(tmp_path, "float16"), [[5, 9]])
