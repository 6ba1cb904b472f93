"""Small models with random weights, saved as users' models are."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM, LlamaTokenizer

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


def sentencepiece_tokenizer():
    """Like Llama 2's: a space before every text, a BOS, and bytes for what it has no piece for."""
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    pieces += [*"\u2581abcdefghijklmnopqrstuvwxyz", "\u2581a"]
    vocab = {piece: i for i, piece in enumerate(pieces)}
    tokenizer = LlamaTokenizer(vocab=vocab, merges=[("\u2581", "a")], add_bos_token=True)
    tokenizer.chat_template = "<s>{% for m in messages %}{{ m.content }}</s>{% endfor %}reply:"
    return tokenizer


def save_tiny(folder, architecture, tokenizer=None, **shape):
    torch.manual_seed(0)
    config = AutoConfig.for_model(architecture, **TINY | shape)
    model = AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            torch.nn.init.normal_(parameter, std=0.3)
    model.save_pretrained(folder)
    (tokenizer or sentencepiece_tokenizer()).save_pretrained(folder)
    return model
