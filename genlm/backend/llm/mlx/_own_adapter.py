"""Applies the adapter that is saved in a model's folder or repository, as transformers does."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import mlx.core as mx
from mlx import nn
from mlx_lm.models.cache import make_prompt_cache
from transformers.utils import cached_file

from .._checkpoints.adapter_config import AdapterError
from .._checkpoints.adapter_files import WEIGHT_FILES, checked_factors
from .._checkpoints.adapter_sources import read_adapter
from .._schedule.engine import SavedAdapter
from ._layers import Layers
from ._mending.classes import extend
from ._module_copy import copy_modules, intercept

_CONFIG = "adapter_config.json"
_FAILURES = ("missing_entries", "connection_errors", "gated_repo")


class OwnAdapter(NamedTuple):
    saved: SavedAdapter
    base: str | None  # the model that it is for, or None for the one in its folder


class _Adapted(nn.Module):
    """A linear layer or an embedding with an adapter. Its weights and their names are unchanged."""

    def __call__(self, x: mx.array) -> mx.array:
        out = super().__call__(x)
        low_rank = self._down[x] if mx.issubdtype(x.dtype, mx.integer) else x @ self._down
        return (out + low_rank @ self._up).astype(out.dtype)


class _AdaptedHead(nn.Module):
    """An embedding that is also the head, with an adapter on the head."""

    def as_linear(self, x: mx.array) -> mx.array:
        out = super().as_linear(x)
        return (out + x @ self._head_down @ self._head_up).astype(out.dtype)


def find_adapter(name: str, revision: str | None) -> OwnAdapter | None:
    """The adapter in a model's folder or hub repository, if there is one."""
    if not (file := _fetch(name, _CONFIG, revision)):
        return None
    for weights in WEIGHT_FILES:
        if _fetch(name, weights, revision):
            break
    saved = read_adapter(Path(file).parent)
    # transformers takes only a local folder's weights for the base. A repository's may be merged.
    if Path(name, "config.json").is_file() or "lora_parameters" in saved.config:
        return OwnAdapter(saved, None)
    if not (base := saved.config.get("base_model_name_or_path")):
        raise ValueError(
            f"the adapter in {name!r} names no base model: load that, and give the adapter's "
            "folder to add_new_lora"
        )
    return OwnAdapter(saved, base)


def apply_adapter(model: nn.Module, saved: SavedAdapter) -> None:
    """Make the adapter a part of the model, or raise `AdapterError`."""
    modules = dict(model.named_modules())
    called, num_embeddings = _trace(model)
    layers = Layers(modules, num_embeddings)
    for given, factors in checked_factors(saved, layers.find_parameter).items():
        name, *shape = layers.find_layer(given) or ("",)
        down, up = (mx.array(matrix.numpy()) for matrix in factors)
        if shape != [len(down), up.shape[1]]:
            raise AdapterError(f"the model has no linear layer or embedding that fits {given!r}")
        if name not in modules:
            extend(modules[layers.embedding_name], _AdaptedHead, _head_down=down, _head_up=up)
        elif name in called and not isinstance(modules[name], _Adapted):
            extend(modules[name], _Adapted, _down=down, _up=up)
        else:
            raise AdapterError(f"the model does not call {given!r} as a layer of its own")


def _fetch(name: str, file: str, revision: str | None) -> str | None:
    """As transformers looks for an adapter: offline, a file that is not cached does not exist."""
    quiet = {f"_raise_exceptions_for_{what}": False for what in _FAILURES}
    found: str | None = cached_file(name, file, revision=revision, **quiet)
    return found


def _trace(model: nn.Module) -> tuple[set[str], int]:
    """The modules that a model calls, and the width of its logits. Nothing is computed."""
    called, spare = set(), copy_modules(model)

    def note(name: str, layer: Callable[..., object], *args: object, **kwargs: object) -> object:
        called.add(name)
        return layer(*args, **kwargs)

    for name, module in spare.named_modules():
        if "weight" in module:
            intercept(module, functools.partial(note, name))
    width = spare(mx.array([[0, 0]]), cache=make_prompt_cache(spare)).shape[2]
    for module in spare.modules():
        dict.clear(module)  # an intercepted module is part of a cycle, which would keep its weights
    return called, width
