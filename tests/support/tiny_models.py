"""Small models with random weights, saved as users' models are."""

import json

import torch
from safetensors.torch import save_file
from tokenizers.pre_tokenizers import ByteLevel
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, LlamaTokenizer, Qwen2Tokenizer

TINY = {
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 512,
    "initializer_range": 0.3,  # large enough that a wrong key changes the answer
    "vocab_size": 300,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
GROUPED = {"num_key_value_heads": 2, "intermediate_size": 48}
WINDOWED = GROUPED | {"sliding_window": 20}
MIXED = WINDOWED | {"head_dim": 16, "layer_types": ["sliding_attention", "full_attention"]}
VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
SHAPES = {
    "gemma": GROUPED | {"head_dim": 16},
    "gemma2": MIXED | {"attn_logit_softcapping": 1.0},
    "gemma3": {"text_config": TINY | MIXED, "vision_config": VISION | {"num_attention_heads": 2}},
    "gemma3_text": MIXED,
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
    "gpt_neox": {"intermediate_size": 48},
    "granite": GROUPED | {"attention_multiplier": 0.2, "logits_scaling": 2.0},
    "llama": GROUPED,
    "mistral": WINDOWED,
    "mixtral": WINDOWED | {"num_local_experts": 4},
    "olmo2": GROUPED,
    "phi": GROUPED,
    "phi3": WINDOWED,
    "qwen2": MIXED | {"use_sliding_window": True},
    "qwen3": MIXED | {"use_sliding_window": True},
    "qwen3_moe": GROUPED
    | {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
    "smollm3": MIXED | {"use_sliding_window": True, "no_rope_layers": [1, 0]},
    "t5": {"d_kv": 8, "d_ff": 48, "decoder_start_token_id": 0},
}


def sentencepiece_tokenizer():
    """Like Llama 2's: a space before every text, a BOS, and bytes for what it has no piece for."""
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    pieces += [*"\u2581abcdefghijklmnopqrstuvwxyz", "\u2581a"]
    vocab = {piece: i for i, piece in enumerate(pieces)}
    tokenizer = LlamaTokenizer(vocab=vocab, merges=[("\u2581", "a")], add_bos_token=True)
    tokenizer.chat_template = "<s>{% for m in messages %}{{ m.content }}</s>{% endfor %}reply:"
    return tokenizer


def save_tiny(folder, architecture, tokenizer=None, head=AutoModelForCausalLM, **shape):
    torch.manual_seed(0)
    config = AutoConfig.for_model(architecture, **TINY | SHAPES.get(architecture, {}) | shape)
    model = head.from_config(config, attn_implementation="eager").eval()
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            torch.nn.init.normal_(parameter, std=0.3)
        elif "norm" in name:
            torch.nn.init.normal_(parameter, mean=1, std=0.3)
    model.save_pretrained(folder)
    (tokenizer or sentencepiece_tokenizer()).save_pretrained(folder)
    return model


def qwen_tokenizer():
    """Bytes, and a merge that hides a new line in the token before it, as Qwen's has. No BOS."""
    pieces = [*sorted(ByteLevel.alphabet()), ".\u010a", "<|endoftext|>"]
    vocab = {piece: i for i, piece in enumerate(pieces)}
    tokenizer = Qwen2Tokenizer(vocab=vocab, merges=[(".", "\u010a")])
    tokenizer.add_tokens(["<|im_start|>", "<|im_end|>", "<extra_0>"], special_tokens=True)
    tokenizer.chat_template = (
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
        "{{ '<|im_start|>assistant\n' if add_generation_prompt else '<|endoftext|>' }}"
    )
    return tokenizer


def save_qwen_prm(folder, **shape):
    """Laid out as Qwen2.5-Math-PRM is, less its code. Returns a plain pass from ids to logits."""
    body = save_tiny(folder, "qwen2", qwen_tokenizer(), AutoModel, **shape)
    size, linear = body.config.hidden_size, torch.nn.Linear
    score = torch.nn.Sequential(linear(size, size), torch.nn.ReLU(), linear(size, 2))
    parts = {"model": body, "score": score, "lm_head": linear(size, 300, bias=False)}
    save_file(torch.nn.ModuleDict(parts).state_dict(), folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    config["architectures"] = ["Qwen2ForProcessRewardModel"]
    config["auto_map"] = {
        "AutoConfig": "configuration_qwen2_rm.Qwen2RMConfig",
        "AutoModel": "modeling_qwen2_rm.Qwen2ForProcessRewardModel",
    }
    (folder / "config.json").write_text(json.dumps(config))
    return torch.inference_mode()(lambda ids: score(body(torch.tensor([ids]))[0][0]))
