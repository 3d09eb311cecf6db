"""An mlx-lm model as a `Network`."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import mlx.core as mx
import numpy as np
import torch
from mlx import nn
from mlx.utils import tree_flatten
from mlx_lm.models.cache import KVCache, RotatingKVCache, make_prompt_cache

from .._checkpoints import positions
from .._local.lora import Adapters
from .._local.network import (
    PROBE_ERRORS,
    SAMPLE_TOKENS,
    Network,
    Packed,
    UnsupportedModelError,
    plain_attributes,
)
from .._local.patches import Calls, own_callables
from .._reduce.reduce import Indices
from .._schedule.engine import ModelInfo
from ._config import Config
from ._layers import Layers, to_torch, torch_dtype
from ._mending.classes import classes_of, is_library_class
from ._mending.model import mend
from ._mending.rope import ROPE_NAMES, Rope
from ._module_copy import intercept
from ._pool import PackedStep, PoolCache, rotate


class MlxNetwork(Network[mx.array]):
    array_type = mx.array

    def __init__(
        self,
        module_copy: nn.Module,
        originals_logits: torch.Tensor | None,
        end_ids: set[int],
        config: Config | None = None,
    ) -> None:
        """`originals_logits` and `config` are from `logits_if_patched` and `find_config`."""
        self._model = module_copy
        self._pool = {}
        self.adapters = Adapters()
        copys_logits = None if originals_logits is None else _sample_logits(module_copy)
        mend(module_copy, config, keep_edits=True)
        self._modules: dict[str, nn.Module] = dict(module_copy.named_modules())
        self._read_traits(end_ids)
        self._layers = Layers(self._modules, self.info.num_embeddings)
        if originals_logits is not None and self.has_custom_code:
            self._check_copy(copys_logits, originals_logits)
        for name, module in self._modules.items():
            if name.rpartition(".")[2] in ROPE_NAMES:
                intercept(module, rotate)
        for name in ("language_model.model", "model", "transformer", "backbone"):
            if name in self._modules:
                intercept(self._modules[name], self._run_trunk)
                break
        self._caches = make_prompt_cache(self._model)
        self.reference(np.zeros((1, 1), np.int64))
        self._note_hidden_size()

    def reference(self, tokens: Indices) -> torch.Tensor:
        self.adapters.route(np.zeros(tokens.size, dtype=np.int64))
        return to_torch(self._model(_array(tokens), cache=make_prompt_cache(self._model)))

    def run_batch(
        self,
        tokens: Indices,
        adapter_id: int,
        rows: list[Indices],
        start: int | None,
        state: Any,
        runs: object = (),
    ) -> tuple[Iterator[torch.Tensor], object]:
        if state is None:
            state = make_prompt_cache(self._model)
            for cache in state:
                if type(cache) in (KVCache, RotatingKVCache):
                    cache.step = 1  # a snapshot needs no room to grow
        return self._logits(tokens, state, np.full(tokens.size, adapter_id), rows), state

    def run_packed(self, packed: Packed, rows: list[Indices]) -> Iterator[torch.Tensor]:
        step = PackedStep(packed)
        caches = [PoolCache(self._pool, i, _window(c), step) for i, c in enumerate(self._caches)]
        logits = self._logits(packed.tokens[None], caches, packed.adapter_ids, rows)
        if not self._pool:
            raise UnsupportedModelError("it keeps no keys and values")
        mx.eval(list(self._pool.values()))
        return logits

    def join(self, arrays: list[mx.array]) -> mx.array:
        return mx.concatenate(arrays)

    def separate(self, array: mx.array) -> list[mx.array]:
        rows = [array[mx.array([i])] for i in range(array.shape[0])]  # a slice would be a view
        mx.async_eval(rows)
        return rows

    def find_layer(self, name: str) -> tuple[str, int, int] | None:
        return self._layers.find_layer(name)

    def find_parameter(self, name: str) -> torch.Tensor | None:
        return self._layers.find_parameter(name)

    def adapt(self, name: str) -> None:
        adapted = functools.partial(_adapted, self.adapters, name)
        if name in self._modules:
            intercept(self._modules[name], adapted)
        else:
            embedding = self._modules[self._layers.embedding_name]
            embedding.as_linear = functools.partial(adapted, embedding.as_linear)

    def upload(self, name: str, weight: torch.Tensor) -> mx.array:
        return mx.array(weight.numpy())

    def close(self) -> None:
        self.adapters.loaded.clear()
        for module in self._modules.values():
            dict.clear(module)  # an intercepted module is part of a cycle
        mx.clear_cache()

    def _read_traits(self, end_ids: set[int]) -> None:
        model, modules = self._model, self._modules
        try:
            logits = model(mx.array([[0]]), cache=make_prompt_cache(model))
            num_embeddings = logits.shape[2]
        except (AttributeError, TypeError) as error:
            raise UnsupportedModelError(
                f"{type(model).__name__} must have layers, take tokens and a cache, and return "
                f"logits, as mlx-lm's models do ({error})"
            ) from error
        self.logits_dtype = torch_dtype(logits)
        # Outer modules come first. A multimodal model's own arguments state no length.
        outer_first = (modules[name] for name in sorted(modules, key=len))
        limits = (positions.context_limit(getattr(m, "args", None)) for m in outer_first)
        stated = (limit for limit in limits if limit != positions.UNLIMITED)
        ropes = [module for module in modules.values() if isinstance(module, Rope)]
        window = next(stated, positions.UNLIMITED)
        limit = min([window, *(rope.max_length for rope in ropes)])
        self.stable_length = min([limit, *(rope.stable_length for rope in ropes)])
        self.info = ModelInfo(
            "mlx",
            max_context_length=limit,
            model_length=window,
            num_embeddings=num_embeddings,
            dtype=str(self.logits_dtype).removeprefix("torch."),
            device=mx.default_device().type.name,
            end_ids=end_ids,
        )
        weights = [(name, w.shape, str(w.dtype)) for name, w in tree_flatten(model.parameters())]
        layers = [(name, type(m), plain_attributes(m)) for name, m in modules.items()]
        kinds = dict.fromkeys(kind for module in modules.values() for kind in classes_of(module))
        calls = Calls([*kinds, *(each for m in modules.values() for each in own_callables(m))])
        self.structure = hash((*weights, *layers, calls.fingerprint))
        self.has_custom_code = bool(calls.patched) or not all(map(is_library_class, kinds))
        self.is_low_precision = any(w.itemsize < 4 for _, w in tree_flatten(model.parameters()))
        self.on_cpu = mx.default_device() == mx.cpu

    def _logits(
        self, tokens: Indices, caches: Sequence[object], adapter_ids: Indices, rows: list[Indices]
    ) -> Iterator[torch.Tensor]:
        call_model = functools.partial(self._model, _array(tokens), cache=caches)
        return map(to_torch, self._run(call_model, adapter_ids, rows))

    def _take_rows(self, batch: mx.array, rows: Indices) -> mx.array:
        return batch.flatten(0, 1)[_array(rows)]

    def _as_tensor(self, array: mx.array) -> torch.Tensor:
        return to_torch(array)


def logits_if_patched(model: nn.Module) -> torch.Tensor | None:
    """The logits of a few tokens, if a patch might tell the model from a copy of it."""
    modules = model.modules()
    if any(isinstance(module, nn.Dropout) and module.training for module in modules):
        return None
    kinds = {kind for module in modules for kind in classes_of(module) if is_library_class(kind)}
    return _sample_logits(model) if Calls(kinds).patched else None


def _sample_logits(model: nn.Module) -> torch.Tensor | None:
    try:
        return to_torch(model(mx.array(SAMPLE_TOKENS), cache=make_prompt_cache(model)))
    except PROBE_ERRORS:
        return None


def _window(cache: KVCache | RotatingKVCache) -> int | None:
    if type(cache) is KVCache:
        return None
    if type(cache) is RotatingKVCache and not cache.keep:
        return int(cache.max_size)
    raise UnsupportedModelError(f"it keeps its state in a {type(cache).__name__}")


def _array(indices: Indices) -> mx.array:
    return mx.array(indices.astype(np.int32))


def _adapted(
    adapters: Adapters[mx.array], name: str, layer: Callable[[mx.array], mx.array], x: mx.array
) -> mx.array:
    out = layer(x)
    for run, (down, up) in adapters.updates(name, out.shape):
        is_embedding = mx.issubdtype(x.dtype, mx.integer)
        low_rank = down[x[..., run]] if is_embedding else x[..., run, :] @ down
        out[..., run, :] = (out[..., run, :] + low_rank @ up).astype(out.dtype)
    return out
