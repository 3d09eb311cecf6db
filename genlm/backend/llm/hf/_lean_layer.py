"""Llama-style decoder layers in fewer torch calls, for packed steps in float32 on a CPU.

Reading a layer's weights empties the CPU's caches, which makes each small call after it slow.
"""

from typing import Any

import torch
from torch import nn, rms_norm
from torch._C._nn import silu  # its public name may be patched

from ._attention import OpaqueMask, current_attention
from ._traits import has_global_hooks, is_known_code

_FAMILIES = ("Llama", "Mistral", "Qwen2", "Qwen3")


class LeanLayer:
    """Stands in for a layer's `forward`. It skips that of the norms, attention and MLP.

    Linear layers are still called, so whatever wraps or adapts them applies.
    """

    def __init__(self, layer: Any, rotation: "_Rotation") -> None:
        attention, mlp = layer.self_attn, layer.mlp
        self._layer = layer
        self._rotation = rotation
        self._norms = [_Norm(norm) for norm in _norms_of(layer)]
        self._qkv = attention.q_proj, attention.k_proj, attention.v_proj
        self._others = attention.o_proj, mlp.gate_proj, mlp.up_proj, mlp.down_proj
        self._head_size, self._scale = attention.head_dim, attention.scaling

    def __call__(self, x: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        mask = kwargs.get("attention_mask")
        if not isinstance(mask, OpaqueMask) or has_global_hooks():
            out: torch.Tensor = type(self._layer).forward(self._layer, x, *args, **kwargs)
            return out
        before_attention, before_mlp, *head_norms = self._norms
        o_proj, gate_proj, up_proj, down_proj = self._others
        batch, length, _ = x.shape
        normed = before_attention(x)
        query, key, value = (
            linear(normed).reshape(batch * length, -1, self._head_size) for linear in self._qkv
        )
        if head_norms:
            query, key = head_norms[0](query), head_norms[1](key)
        query, key = self._rotation(query, key, *kwargs["position_embeddings"])
        attended = current_attention.get().attend(query, key, value, mask.window, self._scale)
        x = x + o_proj(attended.view(batch, length, -1))
        normed = before_mlp(x)
        gate, up = gate_proj(normed), up_proj(normed)
        return x.add_(down_proj(silu(gate).mul_(up)))


class _Norm:
    def __init__(self, norm: Any) -> None:
        self._arguments = norm.weight.shape, norm.weight, norm.variance_epsilon

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        return rms_norm(x, *self._arguments)


class _Rotation:
    """RoPE for [tokens, heads, size] queries and keys. All layers share its tables of a step."""

    def __init__(self) -> None:
        self._source: torch.Tensor | None = None

    def __call__(
        self, query: torch.Tensor, key: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor
    ) -> tuple[torch.Tensor, ...]:
        half = query.shape[2] // 2
        if cos is not self._source:
            self._source, self._cos = cos, cos.reshape(-1, 1, 2 * half)
            self._sin = torch.cat([-sin[..., :half], sin[..., half:]], -1).view_as(self._cos)
        both = torch.cat([query, key], 1)
        both = both.roll(half, 2).mul_(self._sin).addcmul_(both, self._cos)
        return both.split_with_sizes([query.shape[1], key.shape[1]], 1)


def make_layers_lean(model: nn.Module) -> None:
    """Replace the `forward` of each layer in which nothing that would be skipped is changed."""
    rotation = _Rotation()
    layers: list[Any] = [layer for layer in model.modules() if _suits(layer)]
    for layer in layers:
        layer.forward = LeanLayer(layer, rotation)


def _suits(layer: Any) -> bool:
    family = type(layer).__name__.removesuffix("DecoderLayer")
    if family not in _FAMILIES or not _is_stock(layer, f"{family}DecoderLayer"):
        return False
    if not (
        _is_stock(layer.self_attn, f"{family}Attention")
        and _is_stock(layer.mlp, f"{family}MLP")
        and _is_stock(layer.mlp.act_fn, "SiLUActivation")
    ):
        return False
    return all(_is_stock(norm, f"{family}RMSNorm") for norm in _norms_of(layer)) and all(
        each.dtype == torch.float32 and each.device.type == "cpu" for each in layer.parameters()
    )


def _norms_of(layer: Any) -> list[Any]:
    norms = [layer.input_layernorm, layer.post_attention_layernorm]
    if type(layer).__name__ == "Qwen3DecoderLayer":
        norms += [layer.self_attn.q_norm, layer.self_attn.k_norm]
    return norms


def _is_stock(module: nn.Module, name: str) -> bool:
    """Whether it is transformers' class of that name, with no hook or other `forward`."""
    kind = type(module)
    return (
        kind.__name__ == name
        and is_known_code(kind)
        and is_known_code(kind.forward)
        and "forward" not in vars(module)
        and all(map(_only_records, module._forward_hooks.values()))
        and not module._forward_pre_hooks
    )


def _only_records(hook: Any) -> bool:
    """transformers leaves these behind after a call with `output_hidden_states`."""
    return getattr(hook, "__module__", None) == "transformers.utils.output_capturing"
