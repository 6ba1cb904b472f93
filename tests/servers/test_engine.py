"""The engine against a plain transformers forward pass."""

import random
from dataclasses import replace

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from loomwork import JobError
from loomwork.servers.engine.core import Engine, load_engines
from loomwork.servers.engine.hardware import detect
from loomwork.servers.engine.loading import ARCHITECTURES, load
from loomwork.servers.engine.sequence import Distribution, Sequence
from loomwork.servers.engine.text import TextStream
from tests.support.helpers import MODEL

TINY = {
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 256,
    "initializer_range": 0.3,  # large enough that a wrong key changes the answer
    "vocab_size": 300,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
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


def check_a_tree_workload(engine, reference):
    """Siblings, then their children and ragged questions about them, partly from the cache."""
    rng = random.Random(0)
    shared = rng.choices(range(10, 300), k=40)
    prompts = [shared + rng.choices(range(10, 300), k=size) for size in (0, 3, 45)] + [[7]]
    first = generate(engine, prompts, n=3)
    texts = [sequence.prompt + sequence.output for sequence in first[::4]]
    second = generate(engine, [text + [9] * size for text in texts for size in (0, 4)] + prompts)
    for sequence in first + second:
        rows = reference(sequence.prompt + sequence.output)[len(sequence.prompt) - 1 : -1]
        for row, pick in zip(rows, sequence.picks, strict=True):
            assert pick.logprob == pytest.approx(row[pick.token_id].item(), abs=1e-3)
            assert pick.others == pytest.approx({5: row[5].item(), 6: row[6].item()}, abs=1e-3)


@pytest.fixture(scope="module")
def save_tiny(tmp_path_factory):
    tokenizer = AutoTokenizer.from_pretrained(MODEL)

    def save(architecture, **shape):
        torch.manual_seed(0)
        config = AutoConfig.for_model(architecture, **TINY | shape)
        model = AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
        folder = tmp_path_factory.mktemp(architecture)
        model.save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        return model, str(folder)

    return save


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_every_architecture_matches_a_plain_forward_pass(save_tiny, architecture):
    model, folder = save_tiny(architecture, **SHAPES[architecture])

    @torch.inference_mode()
    def reference(token_ids):
        return model(torch.tensor([token_ids])).logits[0].log_softmax(-1)

    check_a_tree_workload(load_engines({folder: "float32"}, 0.01)[folder], reference)


@pytest.fixture(scope="module")
def real():
    return load(MODEL, "float32", detect())


@pytest.mark.parametrize(("num_slots", "step_tokens"), [(2000, 1024), (130, 16)])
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


def test_what_the_engine_would_compute_wrongly_is_refused(save_tiny, tmp_path):
    _, folder = save_tiny("bloom")
    with pytest.raises(JobError, match="a bloom model"):
        load_engines({folder: "auto"}, 0.01)
    with pytest.raises(JobError, match="cannot load"):
        load_engines({str(tmp_path): "auto"}, 0.01)
