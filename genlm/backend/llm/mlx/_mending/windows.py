"""Gives each layer of a model the sliding window that its config states."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any

import mlx.core as mx
from mlx import nn
from mlx_lm.models.base import create_attention_mask
from mlx_lm.models.cache import KVCache, RotatingKVCache, make_prompt_cache
from transformers import PreTrainedConfig

from .classes import extend
from .settings import is_read

# Families in which a `sliding_window` applies to every layer.
ALL_WINDOWED = ("mistral", "mixtral", "phi3", "phimoe", "qwen3_moe", "starcoder2")


class _OwnMask(nn.Module):
    """An attention that makes its own mask, since the model makes one for unlike layers."""

    own_window: int | None

    def __call__(self, x: mx.array, mask: Any = None, cache: Any = None, **others: Any) -> Any:
        as_array = isinstance(mask, mx.array)  # Gemma 2 takes no other form
        mask = create_attention_mask(x, cache, self.own_window, as_array)
        return super().__call__(x, mask, cache, **others)


def has_windows(model: nn.Module) -> bool:
    return any(isinstance(cache, RotatingKVCache) for cache in make_prompt_cache(model))


def mend_windows(model: nn.Module, config: PreTrainedConfig) -> Iterator[str]:
    """Give the layers the windows that they lack. Yield what can't be mended."""
    caches = make_prompt_cache(model)
    own = [cache.max_size if isinstance(cache, RotatingKVCache) else None for cache in caches]
    wanted = _windows(config, len(model.layers))
    # Layers that share another's cache come last. A cache that the user chose stays.
    if wanted is None or wanted[: len(own)] == own or "make_cache" in vars(model):
        return
    is_plain = all(type(cache) in (KVCache, RotatingKVCache) for cache in caches)
    # In other families with windows, a layer's type also decides whether it has positions.
    if not is_plain or len(wanted) != len(own) or (any(own) and config.model_type != "gemma3_text"):
        yield "the order of its layer_types, or its sliding_window"
        return
    model.make_cache = functools.partial(_make_caches, *wanted)
    if len(set(wanted)) > 1 or any(own):  # otherwise the first cache makes the mask for all
        for layer, window in zip(model.layers, wanted, strict=True):
            extend(layer.self_attn, _OwnMask, own_window=window)


def _windows(config: PreTrainedConfig, count: int) -> list[int | None] | None:
    """Each layer's window in transformers, or None if the family has no such setting."""
    window, layers = getattr(config, "sliding_window", None), getattr(config, "layer_types", None)
    if config.model_type in ALL_WINDOWED and not layers:
        return [window] * count
    if layers and (config.model_type == "mistral" or is_read(config, "sliding_window")):
        kinds = itertools.islice(itertools.cycle(layers), count)  # the user may have added some
        return [window if kind == "sliding_attention" else None for kind in kinds]
    return None


def _make_caches(*windows: int | None) -> list[KVCache | RotatingKVCache]:
    return [RotatingKVCache(max_size=window) if window else KVCache() for window in windows]
