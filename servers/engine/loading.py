"""Loads a model through transformers, and readies the fastest forward pass that is exact for it."""

import importlib.util
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from transformers import AutoConfig, AutoTokenizer
from transformers.utils.peft_utils import find_adapter_config_file

from loomwork.clients.errors import JobError
from loomwork.clients.wire import Quantize, Task
from loomwork.orchestrator.settings.models import LoadSettings
from loomwork.servers.engine.architectures import (
    PADDED,
    auto_class,
    brings_code,
    is_qwen_prm,
    runs_on_the_trie,
    safe_dtype,
    task_of,
)
from loomwork.servers.engine.forward import ATTENTION_NAME, Forward, stock_forward
from loomwork.servers.engine.fused import FusedForward, can_fuse
from loomwork.servers.engine.hardware import Hardware
from loomwork.servers.engine.linear import replace_linear_layers
from loomwork.servers.engine.qwen_prm import Qwen2ForProcessRewardModel
from loomwork.servers.engine.sequence import Distribution


@dataclass(frozen=True)
class LoadedModel:
    network: Any
    tokenizer: Any
    task: Task
    on_the_trie: Forward | None  # None for a model that must take the plain path
    may_pad: bool
    quantize: Quantize | None
    description: str

    @property
    def device(self) -> torch.device:
        """Where inputs go. Layers that are offloaded have no device, and fetch their own."""
        device: torch.device = self.network.device
        return torch.device("cpu") if device.type == "meta" else device

    @property
    def vocab_size(self) -> int:
        return int(self.network.config.get_text_config().vocab_size)

    @property
    def default_distribution(self) -> Distribution:
        configured = getattr(self.network, "generation_config", None)
        return Distribution().but_for(configured)

    @property
    def eos_token_ids(self) -> list[int]:
        if self.task == "classifier":
            return []
        configured = self.network.generation_config.eos_token_id
        listed = configured if isinstance(configured, list) else [configured]
        return sorted({*listed, self.tokenizer.eos_token_id}.intersection(range(self.vocab_size)))


def load(name: str, settings: LoadSettings, hardware: Hardware) -> LoadedModel:
    """`name` is a model or a PEFT adapter, on the hub or in a folder."""
    try:
        return _load(name, settings, hardware)
    except Exception as error:  # the hub, safetensors and torch share no narrower type
        cause = str(error)
        if "trust_remote_code" in cause:
            cause = "it needs code of its own. If you trust that code, set trust_remote_code"
        raise JobError(f"cannot load the model {name}: {cause}") from error


def _load(name: str, settings: LoadSettings, hardware: Hardware) -> LoadedModel:
    trust = settings.trust_remote_code
    adapter = None
    if find_adapter_config_file(name):
        _require("peft", "an adapter")
        from loomwork.servers.engine.adapters import Adapter

        adapter = Adapter(name)
    base = adapter.base if adapter else name
    config = _load_config(base, trust)
    tokenizer = _load_tokenizer(adapter.tokenizer if adapter else name, trust)
    if adapter:
        adapter.configure(config, tokenizer)
    task, is_stock = task_of(config), not (trust and brings_code(config))
    is_on_the_trie = is_stock and runs_on_the_trie(config)
    may_pad = is_stock and config.model_type in PADDED
    options = _placement(config, settings, hardware)
    if is_on_the_trie:
        options["attn_implementation"] = ATTENTION_NAME
    network, report = _network_class(config).from_pretrained(
        base, config=config, trust_remote_code=trust, output_loading_info=True, **options
    )
    _check_whole(config, report, adapter, is_stock)
    if "device_map" not in options:
        network.to(hardware.device)
    places = set(getattr(network, "hf_device_map", {}).values())
    is_whole = len(places) < 2 and "disk" not in places
    if adapter:
        network = adapter.apply(network, is_whole and not getattr(network, "is_quantized", False))
    network.eval().requires_grad_(False)
    if is_qwen_prm(config):
        network.flatten_head()
    elif is_on_the_trie and task == "classifier" and not hasattr(network, "score"):
        network.score = network.classifier  # as GPT-2's token classifier calls its head

    forward = stock_forward(network, task == "classifier") if is_on_the_trie else None
    if is_whole and is_on_the_trie and can_fuse(network):
        head = network.score if task == "classifier" else network.lm_head
        forward = FusedForward(network, head, hardware)
    elif is_whole and (is_on_the_trie or may_pad):
        replace_linear_layers(network, hardware)
    where = " and ".join(sorted(map(str, places or [hardware.device])))
    facts = [where, str(options["dtype"]).removeprefix("torch."), settings.quantize]
    description = ", ".join(filter(None, facts))
    return LoadedModel(network, tokenizer, task, forward, may_pad, settings.quantize, description)


def _load_config(name: str, trust_remote_code: bool) -> Any:
    config = AutoConfig.from_pretrained(name, trust_remote_code=trust_remote_code)
    if is_qwen_prm(config):  # stock layers need a stock configuration, even if its own is trusted
        return transformers.Qwen2Config.from_pretrained(name, num_labels=2)
    return config


def _network_class(config: Any) -> Any:
    if is_qwen_prm(config):
        return Qwen2ForProcessRewardModel
    return getattr(transformers, auto_class(config))


def _check_whole(config: Any, report: dict[str, Any], adapter: Any, is_stock: bool) -> None:
    """transformers only warns when it makes up weights, or leaves some out."""
    task = task_of(config)
    missing = [key for key in report["missing_keys"] if not (adapter and adapter.supplies(key))]
    if is_stock and brings_code(config) and (missing or report["unexpected_keys"]):
        raise ValueError("its weights are for trust_remote_code")
    if missing:
        raise ValueError(f"it is not a whole {task} model: it has no weights for {min(missing)}")
    if task == "causal" and any(x.endswith("ForMaskedLM") for x in config.architectures or ()):
        raise ValueError("it is a masked language model, which can neither write nor classify")


def _placement(config: Any, settings: LoadSettings, hardware: Hardware) -> dict[str, Any]:
    """The arguments of `from_pretrained` that say where the weights go, and in what form."""
    is_auto = settings.dtype == "auto"
    dtype = safe_dtype(config, hardware.fast_dtype) if is_auto else getattr(torch, settings.dtype)
    options: dict[str, Any] = {"dtype": dtype}
    if settings.quantize:
        _require("bitsandbytes", "quantize")
        options["quantization_config"] = transformers.BitsAndBytesConfig(
            load_in_8bit=settings.quantize == "8bit",
            load_in_4bit=settings.quantize == "4bit",
            bnb_4bit_quant_type="nf4",
            bnb_4bit_compute_dtype=dtype,
        )
    if settings.device_map or settings.quantize or hasattr(config, "quantization_config"):
        _require("accelerate", "device_map or quantised weights")
        options["device_map"] = settings.device_map or {"": hardware.device}
    return options


def _load_tokenizer(name: str, trust_remote_code: bool) -> Any:
    tokenizer: Any = AutoTokenizer.from_pretrained(
        name, trust_remote_code=trust_remote_code, mistral_format=False
    )
    # A tokenizer is saved with whatever truncation and padding its last call asked for.
    tokenizer.backend_tokenizer.no_truncation()
    tokenizer.backend_tokenizer.no_padding()
    if not tokenizer.backend_tokenizer.encode("a", add_special_tokens=False).ids:
        raise ValueError("its tokenizer files are missing")
    return tokenizer


def _require(package: str, purpose: str) -> None:
    if importlib.util.find_spec(package) is None:
        raise ValueError(f"{purpose} needs {package}: install Loomwork with its `models` extra")
