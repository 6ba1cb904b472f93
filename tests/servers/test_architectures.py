"""Every type of model that the engine vouches for, against a plain transformers forward pass."""

import pytest
import torch
from transformers import (
    AutoModelForCausalLM,
    AutoModelForSeq2SeqLM,
    AutoModelForSequenceClassification,
)

from loomwork.servers.engine.architectures import ON_THE_TRIE, PADDED
from tests.support.engines import (
    check_a_classifier,
    check_a_tree_workload,
    check_picks,
    generate,
    load_one,
    plain_forward,
    ragged_prompts,
)
from tests.support.tiny_models import save_tiny

ENCODERS = sorted(set(PADDED) - {"bloom", "falcon", "t5"})
BART = {"decoder_layers": 2, "decoder_attention_heads": 4, "encoder_ffn_dim": 8, "init_std": 0.3}


@pytest.mark.parametrize("architecture", ON_THE_TRIE)
def test_on_the_trie(tmp_path, architecture):
    model = save_tiny(tmp_path, architecture)
    engine = load_one(tmp_path)
    assert engine.is_on_the_trie
    check_a_tree_workload(engine, plain_forward(model))


@pytest.mark.parametrize(
    ("architecture", "shape"),
    [
        ("llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}),
        ("llama", {"rope_parameters": {"rope_type": "yarn", "factor": 4.0}}),
        ("llama", {"hidden_act": "gelu"}),
        ("llama", {"head_dim": 12}),
        ("gpt_neox", {"use_parallel_residual": False}),
    ],
    ids=str,
)
def test_variants_on_the_trie(tmp_path, architecture, shape):
    model = save_tiny(tmp_path, architecture, **shape)
    check_a_tree_workload(load_one(tmp_path), plain_forward(model))


@pytest.mark.parametrize(
    ("architecture", "shape"),
    [
        ("bloom", {}),
        ("falcon", {}),
        ("falcon", {"alibi": True, "multi_query": False, "parallel_attn": False}),
        ("falcon", {"new_decoder_architecture": True, "num_kv_heads": 2}),
        ("opt", {"ffn_dim": 48, "init_std": 0.3}),  # one that the engine knows nothing of
        ("mamba", {}),  # and one with no attention
    ],
    ids=str,
)
def test_on_the_plain_path(tmp_path, architecture, shape):
    model = save_tiny(tmp_path, architecture, **shape)
    engine = load_one(tmp_path)
    assert not engine.is_on_the_trie
    check_a_tree_workload(engine, plain_forward(model))


@pytest.mark.slow
def test_real_gpt2_in_the_dtype_that_is_chosen_for_it():
    name = "openai-community/gpt2"
    reference = plain_forward(AutoModelForCausalLM.from_pretrained(name))
    check_a_tree_workload(load_one(name, 0.1, dtype="auto"), reference, longest=60)


@pytest.mark.parametrize("name", ["t5", "bart", "google/flan-t5-small"])
def test_encoder_decoders(tmp_path, name):
    if "/" in name:
        model = AutoModelForSeq2SeqLM.from_pretrained(name)
    else:
        shape = BART if name == "bart" else {}
        name, model = tmp_path, save_tiny(tmp_path, name, head=AutoModelForSeq2SeqLM, **shape)
    start = model.generation_config.decoder_start_token_id
    for sequence in generate(load_one(name, 0.1), ragged_prompts(), n=2):
        written = torch.tensor([[start, *sequence.output[:-1]]])
        logits = model(torch.tensor([sequence.prompt]), decoder_input_ids=written).logits
        check_picks(sequence.picks, logits[0].log_softmax(-1))


@pytest.mark.parametrize(
    "architecture", [*ENCODERS, "llama", "qwen3", "gemma2", "gemma3", "gpt2", "bloom", "opt"]
)
def test_classifiers(tmp_path, architecture):
    model = save_tiny(tmp_path, architecture, head=AutoModelForSequenceClassification, num_labels=3)
    check_a_classifier(load_one(tmp_path), model)


@pytest.mark.parametrize("architecture", ["llama", "bloom"])
def test_a_reward_model_with_no_padding_token(tmp_path, architecture):
    head = AutoModelForSequenceClassification
    model = save_tiny(tmp_path, architecture, head=head, num_labels=1, pad_token_id=None)
    check_a_classifier(load_one(tmp_path), model)


@pytest.mark.parametrize("architecture", ["llama", "qwen2", "gpt_neox", "bloom"])
def test_bfloat16_matches_within_its_rounding(tmp_path, architecture):
    model = save_tiny(tmp_path, architecture, initializer_range=0.15)
    check_a_tree_workload(load_one(tmp_path, dtype="bfloat16"), plain_forward(model), 0.2)
