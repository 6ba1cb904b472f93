"""The bodies of vLLM's /pooling, as far as it serves token classifiers."""

from typing import Literal

from msgspec import Struct

from loomwork.clients.wire import Inputs, TokenId, Usage

# Qwen's process reward models are read at this token, and their servers report no other.
QWEN_SEPARATOR = "<extra_0>"


class PoolingRequest(Struct, forbid_unknown_fields=True, omit_defaults=True):
    input: Inputs
    model: str | None = None
    task: Literal["token_classify"] | None = None
    add_special_tokens: bool = True
    use_activation: bool | None = None  # false gives logits in place of probabilities
    encoding_format: Literal["float"] = "float"
    # The local process's extension: where it would report every token, it reports only this one.
    at_token_id: TokenId | None = None


class Pooled(Struct):
    index: int
    data: list[list[float]]  # the head's outputs at each token that is reported


class Pooling(Struct):
    model: str
    data: list[Pooled]
    usage: Usage
    id: str = ""
    created: int = 0
    object: str = "list"
    # The local process's extensions. A tokenizer with no BOS has "".
    labels: list[str] | None = None
    bos_token: str | None = None
