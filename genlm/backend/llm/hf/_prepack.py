"""Copies of linear weights in oneDNN's own layout, for small float32 models on an x86 CPU.

A BLAS call rearranges the whole weight matrix each time, which is much of its cost when there are
only as many rows as a sampler has contexts. One row is quickest from the weight as it is, cut into
a block for each thread: some BLAS libraries give a whole matrix-vector product to one thread.
"""

import platform
from collections.abc import Collection

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from .._local.patches import Calls
from ._weight_watch import read_only

_MAX_BYTES = 2 << 30  # of extra memory
_MIN_ELEMENTS = 1 << 16  # below this the call costs more than it saves
_TYPICAL_ROWS = 32


class PrepackedLinear:
    """Stands in for a layer's `forward`."""

    def __init__(self, layer: nn.Linear | Conv1D) -> None:
        self._layer = layer
        self._class = type(layer)
        self._pack()

    def reread(self, parameter_ids: Collection[int]) -> None:
        """Copy the weight again before its next use, if it is one of these."""
        if id(self._layer.weight) in parameter_ids:
            self._weight = None

    def _pack(self) -> None:
        layer = self._layer
        weight = read_only(layer.weight)
        weight = weight.T if isinstance(layer, Conv1D) else weight
        self._weight = torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), _TYPICAL_ROWS)
        self._blocks = None
        self._outputs: int = weight.shape[0]
        self._inputs: int = weight.shape[1]
        threads = torch.get_num_threads()
        if weight.is_contiguous() and not self._outputs % threads:
            self._blocks = weight.view(threads, -1, self._inputs).transpose(1, 2)

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        layer = self._layer
        out: torch.Tensor
        # A parametrisation, which peft may add for one call, changes the layer's class.
        if type(layer) is not self._class or torch.is_autocast_enabled("cpu"):
            out = type(layer).forward(layer, x)
        elif self._blocks is not None and x.numel() == self._inputs:
            row = x.reshape(-1).expand(self._blocks.shape[0], 1, -1)
            out = torch.bmm(row, self._blocks).view(*x.shape[:-1], self._outputs)
            if (bias := layer.bias) is not None:
                out += bias
        else:
            if self._weight is None:
                self._pack()
            linear = torch.ops.mkldnn._linear_pointwise.default
            out = linear(x, self._weight, layer.bias, "none", [], "")
        return out


def prepack(model: nn.Module) -> list[PrepackedLinear]:
    """Replace the `forward` of the model's large, plain linear layers, where that pays."""
    supported = (
        platform.machine().lower() in ("x86_64", "amd64")
        and torch.backends.mkldnn.is_available()
        and torch.backends.mkldnn.enabled
        and hasattr(torch.ops.mkldnn, "_reorder_linear_weight")
        and hasattr(torch.ops.mkldnn, "_linear_pointwise")
    )
    layers: list[nn.Linear | Conv1D] = [layer for layer in model.modules() if _suits(layer)]
    if not supported or sum(layer.weight.nbytes for layer in layers) > _MAX_BYTES:
        return []
    for layer in layers:
        vars(layer)["forward"] = PrepackedLinear(layer)
    return [vars(layer)["forward"] for layer in layers]


def linear_is_patched() -> bool:
    return Calls([nn.Linear, Conv1D]).patched is not None


def _suits(layer: nn.Module) -> bool:
    if type(layer) not in (nn.Linear, Conv1D) or "forward" in vars(layer):
        return False
    weight = layer.weight
    return (
        type(weight) is nn.Parameter
        and weight.dtype == torch.float32
        and weight.device.type == "cpu"
        and weight.numel() >= _MIN_ELEMENTS
    )
