"""What a model's config says that a short probe can't show."""

import contextlib
from typing import Any

import torch

from .._local.network import UNLIMITED

_LENGTH_KEYS = ("max_position_embeddings", "max_seq_len", "max_target_positions")
_ATTENTION_LAYERS = {"full_attention", "sliding_attention", "chunked_attention"}


def context_limit(config: Any) -> int:
    for key in _LENGTH_KEYS:
        if isinstance(limit := getattr(config, key, None), int) and limit > 0:
            return limit
    return UNLIMITED


def stable_length(config: Any) -> int:
    """The length past which LongRoPE turns to other frequencies, for earlier tokens too.

    Dynamic NTK scaling does so only past `max_position_embeddings`, which no context reaches.
    """
    rope = getattr(config, "rope_parameters", None) or getattr(config, "rope_scaling", None) or {}
    limits = [context_limit(config)]
    for scheme in (rope, *rope.values()):  # there may be one for each type of layer
        if isinstance(scheme, dict) and ("long_factor" in scheme or "long_mscale" in scheme):
            key = "original_max_position_embeddings"
            limits += [n for n in (scheme.get(key) or getattr(config, key, None),) if n]
    return min(limits)


def why_not_packed(model: Any, config: Any) -> str | None:
    if getattr(model, "_is_stateful", False):
        return "it has recurrent state"
    if others := set(getattr(config, "layer_types", None) or ()) - _ATTENTION_LAYERS:
        return f"it has layers of type {min(others)!r}"
    if getattr(config, "attn_temperature_tuning", False):
        return "it scales attention by the length of its own cache"
    return None


def is_plain(model: Any) -> bool:
    """Quantised and offloaded layers store tensors as they run, which their owner uses later."""
    return not getattr(model, "is_quantized", False) and all(
        type(parameter) is torch.nn.Parameter and not parameter.is_meta
        for parameter in model.parameters()
    )


def tolerance(model: Any) -> float:
    parameters = list(model.parameters())
    if any(parameter.element_size() < 4 for parameter in parameters):
        return 0.08
    on_cpu = all(parameter.device.type in ("cpu", "meta") for parameter in parameters)
    return 5e-5 if on_cpu else 1e-2  # an accelerator may multiply in TF32


def spare_bytes(model: Any) -> int | None:
    """Half of the memory that is free on the model's fullest accelerator, if torch can tell."""
    devices = {p.device for p in model.parameters() if p.device.type not in ("cpu", "meta")}
    with contextlib.suppress(AttributeError, RuntimeError):
        free = [torch.get_device_module(device).mem_get_info(device)[0] for device in devices]
        return int(min(free)) // 2 if free else None
    return None
