"""What the engine may assume of each type of model. The tests hold every entry to a plain pass."""

from typing import Any

import torch

from loomwork.clients.wire import Task

_AUTO_CLASSES = {
    "causal": "AutoModelForCausalLM",
    "encoder-decoder": "AutoModelForSeq2SeqLM",
    "classifier": "AutoModelForSequenceClassification",
}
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
# These add a hundred or more to all their logits, and 16 bits would round away the differences.
_LARGE_LOGITS = ("bloom", "gpt2", "gpt_neox")
# These number positions from after their padding token.
_OFFSET_POSITIONS = ("camembert", "longformer", "mpnet", "roberta", "xlm-roberta")
_UNSTATED_CONTEXT_TOKENS = 2048
_NO_LIMIT = 10**9  # a tokenizer states a longer one when it has none


def task_of(config: Any) -> Task:
    names = config.architectures or ()
    own = getattr(config, "auto_map", {}).keys() & _AUTO_CLASSES.values()
    is_named_so = any(name.endswith("ForSequenceClassification") for name in names)
    if is_named_so or classifies_tokens(config) or own == {_AUTO_CLASSES["classifier"]}:
        return "classifier"
    return "encoder-decoder" if config.is_encoder_decoder else "causal"


def classifies_tokens(config: Any) -> bool:
    """Whether a classifier has outputs for each token, rather than for a whole text."""
    names = config.architectures or ()
    return is_qwen_prm(config) or any(name.endswith("ForTokenClassification") for name in names)


def is_qwen_prm(config: Any) -> bool:
    return "Qwen2ForProcessRewardModel" in (config.architectures or ())


def auto_class(config: Any) -> str:
    if classifies_tokens(config):
        return "AutoModelForTokenClassification"
    return _AUTO_CLASSES[task_of(config)]


def brings_code(config: Any) -> bool:
    """Whether it has a forward pass of its own, which transformers prefers if it is trusted."""
    return auto_class(config) in getattr(config, "auto_map", {})


def runs_on_the_trie(config: Any) -> bool:
    is_bidirectional = getattr(config.get_text_config(), "use_bidirectional_attention", False)
    return config.model_type in ON_THE_TRIE and not is_bidirectional


def safe_dtype(config: Any, fastest: torch.dtype) -> torch.dtype:
    overflows = fastest == torch.float16 and config.model_type.startswith(("gemma", "t5"))
    return torch.float32 if overflows or config.model_type in _LARGE_LOGITS else fastest


def needs_float32_scores(config: Any) -> bool:
    return config.model_type not in _SMALL_SCORES


def context_length(config: Any, tokenizer: Any) -> int:
    text = config.get_text_config()
    # Past its original length, LongRoPE switches frequencies for every token of a batch.
    rope = getattr(text, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":
        return int(rope["original_max_position_embeddings"])
    stated = getattr(text, "max_position_embeddings", None) or _NO_LIMIT
    if config.model_type in _OFFSET_POSITIONS:
        stated -= (config.pad_token_id or 0) + 1
    # A causal model's tokenizer often understates it.
    if stated == _NO_LIMIT or not (task_of(config) == "causal" or runs_on_the_trie(config)):
        stated = min(stated, tokenizer.model_max_length)
    return int(stated) if 0 < stated < _NO_LIMIT else _UNSTATED_CONTEXT_TOKENS
