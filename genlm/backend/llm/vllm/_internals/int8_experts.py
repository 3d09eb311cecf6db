"""For the workers on a CPU: W8A8 experts in plain torch. On x86, vLLM's own kernel needs AMX."""

from typing import Any

import torch
from torch import nn
from vllm.model_executor.layers.fused_moe.experts.cpu_moe import CPUExpertsInt8
from vllm.model_executor.layers.fused_moe.modular_kernel import FusedMoEExperts
from vllm.model_executor.layers.fused_moe.oracle import int8 as oracle

_stock_kernels = oracle.backend_to_kernel_cls


def add_plain_experts() -> None:
    """Offer vLLM our kernel after its own, for as long as the process lasts."""

    def kernels(backend: oracle.Int8MoeBackend) -> list[type]:
        ours = [PlainInt8Experts] if backend is oracle.Int8MoeBackend.CPU else []
        return [*_stock_kernels(backend), *ours]

    oracle.backend_to_kernel_cls = kernels


class PlainInt8Experts(CPUExpertsInt8):
    """The weights stay in 8 bits, and only the expert at work is widened."""

    is_supported_config = staticmethod(FusedMoEExperts.is_supported_config)  # for any sizes

    @staticmethod
    def _supports_current_device() -> bool:
        return True

    @staticmethod
    def _supports_routing_method(*_: object) -> bool:
        return True  # tokens are routed before `apply`

    @staticmethod
    def _supports_parallel_config(config: Any) -> bool:
        return not config.use_ep

    def process_weights_after_loading(self, layer: nn.Module) -> None:
        """Leave the weights as they were loaded."""

    def apply(
        self,
        output: torch.Tensor,
        hidden_states: torch.Tensor,
        w1: torch.Tensor,
        w2: torch.Tensor,
        topk_weights: torch.Tensor,
        topk_ids: torch.Tensor,
        activation: object,
        apply_router_weight_on_input: bool,
        **_: object,
    ) -> None:
        total = torch.zeros_like(output, dtype=torch.float32)
        for expert in topk_ids[topk_ids >= 0].unique().tolist():
            tokens, choices = (topk_ids == expert).nonzero(as_tuple=True)
            fused = _product(hidden_states[tokens], expert, w1, self.w1_scale, self.w1_bias)
            inner = fused.new_empty(len(tokens), w2.shape[2])
            self.activation(activation, inner, fused)
            result = _product(inner, expert, w2, self.w2_scale, self.w2_bias)
            if not apply_router_weight_on_input:  # or vLLM has weighted the inputs
                result *= topk_weights[tokens, choices, None]
            total.index_add_(0, tokens, result)
        output.copy_(total)


def _product(
    inputs: torch.Tensor,
    expert: int,
    weights: torch.Tensor,
    scales: torch.Tensor,
    biases: torch.Tensor | None,
) -> torch.Tensor:
    """One expert's layer in float32, with each token's inputs rounded to 8 bits."""
    inputs = inputs.float()
    step = inputs.abs().amax(1, keepdim=True).clamp(min=1e-30) / 127
    product = (inputs / step).round() @ weights[expert].float().T * step * scales[expert].flatten()
    return product if biases is None else product + biases[expert]
