"""Loads stock transformers models, and refuses those that the engine would compute wrongly."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from loomwork.clients.errors import JobError
from loomwork.servers.engine.attention import ATTENTION_NAME
from loomwork.servers.engine.hardware import Hardware

# Each of these mixes tokens only through the attention function, and hands it its window and cap.
# The tests compare every one with a plain forward pass.
ARCHITECTURES = (
    "gemma",
    "gemma2",
    "gemma3_text",
    "gpt2",
    "gpt_neox",
    "llama",
    "mistral",
    "phi",
    "phi3",
    "qwen2",
    "qwen3",
)


def load(name: str, dtype: str, hardware: Hardware) -> tuple[Any, Any]:
    """The model and its tokenizer. Code that ships with a model is never run."""
    with _blaming(name):
        config = AutoConfig.from_pretrained(name, trust_remote_code=False)
    if config.model_type not in ARCHITECTURES or getattr(
        config, "use_bidirectional_attention", False
    ):
        raise JobError(
            f"the local process cannot run {name}, a {config.model_type} model. It runs the causal "
            f"forms of {', '.join(ARCHITECTURES)}; for others, start vLLM and pass --server"
        )
    with _blaming(name):
        tokenizer = _load_tokenizer(name)
        loaded: Any = AutoModelForCausalLM.from_pretrained(
            name,
            dtype=_auto_dtype(config, hardware) if dtype == "auto" else getattr(torch, dtype),
            attn_implementation=ATTENTION_NAME,
            trust_remote_code=False,
            output_loading_info=True,
        )
    model, report = loaded
    if missing := sorted(report["missing_keys"]):
        raise JobError(f"{name} is not a whole language model: it has no weights for {missing[0]}")
    with _blaming(name):
        model.to(hardware.device).eval().requires_grad_(False)
    if hardware.device.type == "cpu" and model.dtype == hardware.fast_dtype == torch.bfloat16:
        _pack_linear_layers(model)
    return model, tokenizer


def _load_tokenizer(name: str) -> Any:
    tokenizer: Any = AutoTokenizer.from_pretrained(
        name, trust_remote_code=False, mistral_format=False
    )
    # A tokenizer is saved with whatever truncation and padding its last call asked for.
    tokenizer.backend_tokenizer.no_truncation()
    tokenizer.backend_tokenizer.no_padding()
    if not tokenizer.backend_tokenizer.encode("a", add_special_tokens=False).ids:
        raise ValueError("its tokenizer files are missing")
    return tokenizer


def _auto_dtype(config: Any, hardware: Hardware) -> torch.dtype:
    if hardware.fast_dtype == torch.float16 and config.model_type.startswith("gemma"):
        return torch.float32  # its activations overflow float16
    return hardware.fast_dtype


def context_length(config: Any) -> int:
    # Past its original length, LongRoPE switches frequencies for every token of a batch.
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":
        return int(rope["original_max_position_embeddings"])
    return int(config.max_position_embeddings)


def eos_token_ids(model: Any, tokenizer: Any) -> list[int]:
    configured = model.generation_config.eos_token_id
    listed = configured if isinstance(configured, list) else [configured]
    return sorted({*listed, tokenizer.eos_token_id}.intersection(range(model.config.vocab_size)))


@contextmanager
def _blaming(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the hub, safetensors and torch share no narrower type
        raise JobError(f"cannot load the model {name}: {error}") from error


class _PackedLinear(nn.Module):
    """A linear layer whose weights are put in oneDNN's layout once instead of at every call."""

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self._packed = torch.ops.mkldnn._reorder_linear_weight(linear.weight, None)
        self._bias = None if linear.bias is None else linear.bias.data

    def forward(self, x: Tensor) -> Any:
        return torch.ops.mkldnn._linear_pointwise(x, self._packed, self._bias, "none", [], "")


def _pack_linear_layers(module: nn.Module) -> None:
    if not torch.backends.mkldnn.is_available():
        return
    for name, child in module.named_children():
        if type(child) is nn.Linear:
            setattr(module, name, _PackedLinear(child))
        else:
            _pack_linear_layers(child)
