"""For the workers: makes products of 8-bit integers exact on an x86 CPU without VNNI.

There oneDNN adds 128 to each input, and sums each pair of products in 16 bits, where they saturate.
Inputs up to 0 are safe. So the negative inputs and the negated positive ones are multiplied apart,
which takes twice the arithmetic and no more weights.
"""

import functools
import importlib
import importlib.util
from types import ModuleType
from typing import Any

import torch


def cpu_ops() -> ModuleType:
    has_own_module = importlib.util.find_spec("vllm._cpu_ops")  # from 0.35
    return importlib.import_module("vllm._cpu_ops" if has_own_module else "vllm._custom_ops")


def mend_int8_products() -> None:
    """Call it before a model loads. It lasts as long as the process."""
    ops = cpu_ops()
    exact = _ExactProducts(ops)
    vars(ops).update(create_onednn_scaled_mm=exact.pack, onednn_scaled_mm=exact.multiply)


class _ExactProducts:
    """Stands in for two of vLLM's functions, and only passes calls on where they are exact."""

    def __init__(self, ops: ModuleType) -> None:
        self._stock_pack, self._stock_multiply = ops.create_onednn_scaled_mm, ops.onednn_scaled_mm

    def pack(self, weight: torch.Tensor, scales: torch.Tensor, *options: object) -> Any:
        """`weight` is [inputs, outputs]."""
        if not self._saturates:
            return self._stock_pack(weight, scales, *options)
        packed = self._pack_plainly(weight, scales)
        packed.column_sums = weight.sum(0, dtype=torch.float32) * scales.flatten()
        return packed

    def multiply(
        self,
        packed: Any,
        inputs: torch.Tensor,
        out: torch.Tensor,
        scale: torch.Tensor,
        zero_point: torch.Tensor | None,
        adjustment: torch.Tensor | None,
        bias: torch.Tensor | None,
    ) -> torch.Tensor:
        """`scale` and `zero_point` are those of the inputs: one for each token, or one for all."""
        if not hasattr(packed, "column_sums"):
            self._stock_multiply(packed, inputs, out, scale, zero_point, adjustment, bias)
            return out
        halves = torch.cat([inputs.clamp(max=0), -inputs.clamp(min=0)])
        both, tokens = self._multiply_plainly(packed, halves), inputs.shape[0]
        product = both[:tokens] - both[tokens:]
        if zero_point is not None:
            product -= zero_point.reshape(-1, 1) * packed.column_sums
        product *= scale.reshape(-1, 1)
        return out.copy_(product if bias is None else product + bias)

    @functools.cached_property
    def _saturates(self) -> bool:
        """Ask the kernel itself, since oneDNN's choice depends on more than the CPU's flags."""
        largest = torch.full((64, 64), 127, dtype=torch.int8)
        packed = self._pack_plainly(largest.T, torch.ones(64, 1, dtype=torch.float32))
        products = (self._multiply_plainly(packed, largest[:tokens]) for tokens in (1, 64))
        return any((product != 64 * 127**2).any() for product in products)

    def _pack_plainly(self, weight: torch.Tensor, scales: torch.Tensor) -> Any:
        """For float32 products with a scale for each token, and no zero point."""
        packed = self._stock_pack(weight, scales, torch.float32, True, False, 32)
        packed.scales = scales  # the kernel keeps only their address
        return packed

    def _multiply_plainly(self, packed: Any, inputs: torch.Tensor) -> torch.Tensor:
        out = torch.empty(inputs.shape[0], packed.n, dtype=torch.float32)
        self._stock_multiply(packed, inputs, out, out.new_ones(out.shape[0], 1), None, None, None)
        return out
