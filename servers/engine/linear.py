"""Linear layers in the form that the hardware multiplies fastest."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.pytorch_utils import Conv1D

from loomwork.servers.engine.hardware import Hardware


class Linear(nn.Module):
    """On a CPU the weights are put in oneDNN's layout once, instead of at every call."""

    def __init__(self, weight: Tensor, bias: Tensor | None, hardware: Hardware) -> None:
        super().__init__()
        self._is_packed = weight.device.type == "cpu" and weight.dtype in hardware.packed_dtypes
        self.weight = weight.detach()
        self.bias = None if bias is None else bias.detach()
        if self._is_packed:
            self.weight = torch.ops.mkldnn._reorder_linear_weight(self.weight.contiguous(), None)

    def forward(self, x: Tensor) -> Any:
        if self._is_packed:
            return _POINTWISE.default(x, self.weight, self.bias, "none", [], "")
        return functional.linear(x, self.weight, self.bias)

    def gated(self, x: Tensor, gate: "Linear") -> Any:
        """`self(x) * silu(gate(x))`."""
        if self._is_packed:
            gates = _POINTWISE.default(x, gate.weight, gate.bias, "swish", [], "")
            return _POINTWISE.binary(x, gates, self.weight, self.bias, "mul")
        return functional.silu(gate.forward(x), inplace=True).mul_(self.forward(x))


_POINTWISE: Any = getattr(torch.ops.mkldnn, "_linear_pointwise", None)  # only in builds with oneDNN


def replace_linear_layers(module: nn.Module, hardware: Hardware) -> None:
    """Leaves alone subclasses, such as quantised layers, and what an adapter wraps."""
    if hasattr(module, "base_layer"):
        return
    for name, child in module.named_children():
        if type(child) is nn.Linear:
            setattr(module, name, Linear(child.weight, child.bias, hardware))
        elif type(child) is Conv1D:
            setattr(module, name, Linear(child.weight.T, child.bias, hardware))
        else:
            replace_linear_layers(child, hardware)
