"""Adapters, quantisation, split models and remote code, and what is refused."""

import json
from statistics import fmean

import pytest
import torch
from peft import LoraConfig, PrefixTuningConfig, get_peft_model
from transformers import AutoModelForMaskedLM, AutoModelForSequenceClassification

from loomwork import JobError
from loomwork.servers.engine.hardware import detect
from loomwork.servers.routes.tokens import to_prompts
from tests.support.engines import (
    check_a_classifier,
    check_a_tree_workload,
    generate,
    load_one,
    plain_forward,
)
from tests.support.helpers import MODEL
from tests.support.tiny_models import save_tiny, sentencepiece_tokenizer

REMOTE_CODE = """
import pathlib
from transformers import LlamaConfig, LlamaForCausalLM

pathlib.Path({marker!r}).touch()

class OwnConfig(LlamaConfig):
    model_type = "own"

class OwnModel(LlamaForCausalLM):
    config_class = OwnConfig
"""


def save_adapter(folder, model, **settings):
    """Over the model that is saved in `folder / "base"`."""
    model.name_or_path = model.config.name_or_path = str(folder / "base")
    adapted = get_peft_model(model, LoraConfig(init_lora_weights=False, **settings)).eval()
    adapted.save_pretrained(folder / "adapter")
    return adapted


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("architecture", "settings"),
    [
        ("llama", {"target_modules": "all-linear"}),
        ("llama", {"target_modules": ["v_proj"], "use_dora": True}),
        ("llama", {"target_modules": ["v_proj", "lm_head"]}),
        ("llama", {"target_modules": ["v_proj", "embed_tokens"]}),
        ("gpt2", {}),
        ("bloom", {}),
    ],
    ids=str,
)
def test_an_adapter_gives_what_peft_does(tmp_path, architecture, settings):
    model = save_tiny(tmp_path / "base", architecture, tie_word_embeddings=True)
    adapted = save_adapter(tmp_path, model, task_type="CAUSAL_LM", **settings)
    check_a_tree_workload(load_one(tmp_path / "adapter"), plain_forward(adapted))


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_an_adapter_can_add_tokens(tmp_path):
    model = save_tiny(tmp_path / "base", "llama")
    model.resize_token_embeddings(320, mean_resizing=False)
    adapted = save_adapter(tmp_path, model, task_type="CAUSAL_LM")
    check_a_tree_workload(load_one(tmp_path / "adapter"), plain_forward(adapted))


def test_an_adapter_can_make_a_reward_model_of_a_causal_one(tmp_path):
    save_tiny(tmp_path / "base", "llama")
    model = AutoModelForSequenceClassification.from_pretrained(tmp_path / "base", num_labels=1)
    adapted = save_adapter(tmp_path, model, task_type="SEQ_CLS")
    check_a_classifier(load_one(tmp_path / "adapter"), adapted)


def test_an_adapter_whose_weights_do_not_fit_its_base_is_refused(tmp_path):
    save_adapter(tmp_path, save_tiny(tmp_path / "base", "llama").model)
    with pytest.raises(JobError, match="missing adapter keys"):
        load_one(tmp_path / "adapter")


def test_an_adapter_that_adds_a_prefix_is_refused(tmp_path):
    config = PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    get_peft_model(save_tiny(tmp_path / "base", "llama"), config).save_pretrained(tmp_path)
    with pytest.raises(JobError, match="only adapters that change weights"):
        load_one(tmp_path)


@pytest.mark.parametrize(("quantize", "max_error"), [("8bit", 0.3), ("4bit", 0.8)])
def test_a_quantised_model_is_near_the_whole_one(reference, quantize, max_error):
    engine = load_one(MODEL, 0.1, quantize=quantize)
    prompts = to_prompts(["Once upon a time", "The capital of France is"], True, engine)
    errors = []
    for sequence in generate(engine, prompts, n=2):
        rows = reference(sequence.prompt + sequence.output)[len(sequence.prompt) - 1 : -1]
        pairs = zip(rows, sequence.picks, strict=True)
        errors += [abs(row[pick.token_id].item() - pick.logprob) for row, pick in pairs]
    assert 0.002 < fmean(errors) < max_error


def test_an_adapter_works_on_a_quantised_base(tmp_path):
    model = save_tiny(tmp_path / "base", "llama", initializer_range=0.1)
    adapted = save_adapter(tmp_path, model, task_type="CAUSAL_LM", lora_alpha=64)
    engine = load_one(tmp_path / "adapter", quantize="8bit")
    check_a_tree_workload(engine, plain_forward(adapted), 0.15)


@pytest.mark.parametrize(
    ("architecture", "layers"), [("llama", "model.layers"), ("bloom", "transformer.h")]
)
def test_a_model_split_over_devices(tmp_path, architecture, layers):
    model = save_tiny(tmp_path, architecture)
    names = [name for name, _ in model.named_modules() if name.count(".") == 1 and name != layers]
    device_map = dict.fromkeys([*names, "lm_head", f"{layers}.0"], "cpu") | {f"{layers}.1": "disk"}
    check_a_tree_workload(load_one(tmp_path, device_map=device_map), plain_forward(model))
    check_a_tree_workload(load_one(tmp_path, device_map="auto"), plain_forward(model))


@pytest.mark.parametrize("model_type", ["own", "llama"])
def test_a_models_own_code_runs_only_when_it_is_trusted(tmp_path, monkeypatch, model_type):
    folder, marker = tmp_path / model_type, tmp_path / "ran"
    modules = str(tmp_path.parent / "modules")
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", modules)
    monkeypatch.syspath_prepend(modules)
    model = save_tiny(folder, "llama")
    (folder / "own.py").write_text(REMOTE_CODE.format(marker=str(marker)))
    config = json.loads((folder / "config.json").read_text())
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    config |= {"model_type": model_type, "auto_map": classes}
    (folder / "config.json").write_text(json.dumps(config))
    if model_type == "llama":
        assert load_one(folder).is_on_the_trie
    else:
        with pytest.raises(JobError, match="If you trust that code, set trust_remote_code"):
            load_one(folder)
    assert not marker.exists()
    engine = load_one(folder, trust_remote_code=True)
    assert marker.exists()
    assert not engine.is_on_the_trie
    check_a_tree_workload(engine, plain_forward(model))


def test_what_the_engine_would_compute_wrongly_is_refused(tmp_path):
    save_tiny(tmp_path / "bert", "bert", head=AutoModelForMaskedLM)
    with pytest.raises(JobError, match="masked language model"):
        load_one(tmp_path / "bert")
    save_tiny(tmp_path, "llama").model.save_pretrained(tmp_path)
    with pytest.raises(JobError, match="no weights for lm_head"):
        load_one(tmp_path)
    (tmp_path / "model.safetensors").write_bytes(b"cut off")
    with pytest.raises(JobError, match="cannot load"):
        load_one(tmp_path)


def test_the_context_ends_where_longrope_would_switch(tmp_path):
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [4.0] * 4}
    save_tiny(tmp_path, "phi3", rope_parameters=rope, original_max_position_embeddings=64)
    assert load_one(tmp_path).context_tokens == 64


def test_robertas_context_leaves_out_the_positions_that_it_skips(tmp_path):
    save_tiny(tmp_path, "roberta", head=AutoModelForSequenceClassification, pad_token_id=1)
    assert load_one(tmp_path).context_tokens == 510


def test_truncation_and_padding_saved_with_a_tokenizer_are_ignored(tmp_path):
    tokenizer = sentencepiece_tokenizer()
    tokenizer.backend_tokenizer.enable_truncation(4)
    tokenizer.backend_tokenizer.enable_padding()
    save_tiny(tmp_path, "gpt2", tokenizer, eos_token_id=50256)
    engine = load_one(tmp_path)
    assert list(map(len, to_prompts(["b", "bcdefgh"], False, engine))) == [2, 8]
    assert len(generate(engine, [[5]])[0].picks) == 6  # with an EOS id outside the vocabulary


@pytest.mark.parametrize(
    ("features", "dtype"),
    [({"avx2": True}, torch.float32), ({"avx2": True, "avx512_bf16": True}, torch.bfloat16)],
)
def test_a_cpu_gets_bfloat16_only_if_it_has_instructions_for_it(monkeypatch, features, dtype):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: features)
    assert detect().fast_dtype == dtype
