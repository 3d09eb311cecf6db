"""Copies of linear weights in oneDNN's own layout, for small float32 models on an x86 CPU.

A BLAS call rearranges the whole weight matrix each time, which is much of its cost when there are
only as many rows as a sampler has contexts.
"""

import platform
from typing import Any

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

_MAX_BYTES = 2 << 30  # of extra memory
_MIN_ELEMENTS = 1 << 16  # below this the call costs more than it saves
_TYPICAL_ROWS = 32


class PrepackedLinear:
    """Stands in for a layer's `forward`."""

    def __init__(self, layer: nn.Linear | Conv1D) -> None:
        self._layer = layer
        self._checksum: int | None = None
        self.refresh()

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        out: torch.Tensor = torch.ops.mkldnn._linear_pointwise.default(
            x, self._weight, self._layer.bias, "none", [], ""
        )
        return out

    def refresh(self) -> None:
        """Copy the weights again if they have changed. Writes through `.data` leave no trace."""
        weight = self._layer.weight.detach()
        checksum = int(weight.view(torch.int32).sum(dtype=torch.int32))
        if checksum != self._checksum:
            weight = weight.T if isinstance(self._layer, Conv1D) else weight
            self._weight = torch.ops.mkldnn._reorder_linear_weight(
                weight.contiguous(), _TYPICAL_ROWS
            )
            self._checksum = checksum


def prepack(model: nn.Module) -> list[PrepackedLinear]:
    """Replace the `forward` of the model's large, plain linear layers, where that pays."""
    supported = (
        platform.machine().lower() in ("x86_64", "amd64")
        and torch.backends.mkldnn.is_available()
        and torch.backends.mkldnn.enabled
        and hasattr(torch.ops.mkldnn, "_reorder_linear_weight")
        and hasattr(torch.ops.mkldnn, "_linear_pointwise")
    )
    layers: list[Any] = [layer for layer in model.modules() if _suits(layer)]
    if not supported or sum(layer.weight.nbytes for layer in layers) > _MAX_BYTES:
        return []
    packed = [PrepackedLinear(layer) for layer in layers]
    for layer, forward in zip(layers, packed, strict=True):
        layer.forward = forward
    return packed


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
