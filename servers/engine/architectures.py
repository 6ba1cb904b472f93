"""What the engine may assume of each type of model. The tests hold every entry to a plain pass."""

from typing import Any

import torch

from loomwork.clients.wire import Task

# These have Llama's layers, give or take biases, norms on each head and a window.
FUSED = ("llama", "mistral", "qwen2", "qwen3")
# These mix tokens only through the attention function, and hand it their window and cap.
ON_THE_TRIE = (
    *FUSED,
    "gemma",
    "gemma2",
    "gemma3",
    "gemma3_text",
    "gpt2",
    "gpt_neox",
    "granite",
    "mixtral",
    "olmo2",
    "phi",
    "phi3",
    "qwen3_moe",
    "smollm3",
)
# These are exact under a padding mask. Any other type is batched only with its own length.
PADDED = (
    "bert",
    "bloom",
    "deberta-v2",
    "distilbert",
    "falcon",
    "modernbert",
    "roberta",
    "t5",
    "xlm-roberta",
)
# These keep attention scores small enough to be rounded to bfloat16.
_SMALL_SCORES = ("llama", "mistral", "qwen3")
_UNSTATED_CONTEXT_TOKENS = 2048
_NO_LIMIT = 10**9  # a tokenizer states a longer one when it has none


def task_of(config: Any) -> Task:
    if any(name.endswith("ForSequenceClassification") for name in config.architectures or ()):
        return "classifier"
    return "encoder-decoder" if config.is_encoder_decoder else "causal"


def runs_on_the_trie(config: Any) -> bool:
    is_own_code = type(config).__module__.startswith("transformers.")
    is_bidirectional = getattr(config.get_text_config(), "use_bidirectional_attention", False)
    return is_own_code and config.model_type in ON_THE_TRIE and not is_bidirectional


def needs_float32_scores(config: Any, dtype: torch.dtype) -> bool:
    return config.model_type not in _SMALL_SCORES or dtype == torch.float16


def context_length(config: Any, tokenizer: Any) -> int:
    text = config.get_text_config()
    # Past its original length, LongRoPE switches frequencies for every token of a batch.
    rope = getattr(text, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":
        return int(rope["original_max_position_embeddings"])
    stated = getattr(text, "max_position_embeddings", None) or _NO_LIMIT
    # A causal model's tokenizer often understates it. RoBERTa's configuration overstates it.
    if stated == _NO_LIMIT or not (task_of(config) == "causal" or runs_on_the_trie(config)):
        stated = min(stated, tokenizer.model_max_length)
    return int(stated) if 0 < stated < _NO_LIMIT else _UNSTATED_CONTEXT_TOKENS
