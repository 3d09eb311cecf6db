"""An mlx-lm model as a `Network`."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import mlx.core as mx
import numpy as np
import torch
from mlx import nn
from mlx.utils import tree_flatten
from mlx_lm.models.cache import KVCache, RotatingKVCache, make_prompt_cache

from .._local.kv.tree import Indices
from .._local.lora import Adapters
from .._local.network import UNLIMITED, Network, Packed, UnsupportedModelError
from ._module_copy import intercept, make_twin
from ._pool import Pool, PoolCache, Step, rotate


class MlxNetwork(Network):
    array_type = mx.array

    def __init__(self, model: Any) -> None:
        self._model = make_twin(model)
        self._modules: dict[str, Any] = dict(self._model.named_modules())
        self._pool: Pool = {}
        self._hidden: Any = None
        self._select: Callable[[Any], Any] | None = None
        self.adapters = Adapters()
        self.max_context_length = self.stable_length = _context_limit(model)
        self.num_embeddings = self.reference(np.zeros(1, dtype=np.int64)).shape[1]
        narrow = any(weight.itemsize < 4 for _, weight in tree_flatten(model.parameters()))
        self.tolerance = 0.08 if narrow else 5e-5 if mx.default_device() == mx.cpu else 1e-2
        for name, module in self._modules.items():
            if name.rpartition(".")[2] in ("rope", "rotary_emb"):
                intercept(module, rotate)
        for name in ("language_model.model", "model", "transformer", "backbone"):
            if name in self._modules:
                intercept(self._modules[name], self._run_trunk)
                break
        self._caches = make_prompt_cache(self._model)

    def reference(self, tokens: Indices) -> torch.Tensor:
        self.adapters.route(np.zeros_like(tokens))
        return _to_torch(self._model(_array(tokens[None]), cache=make_prompt_cache(self._model))[0])

    def run_batch(
        self, tokens: Indices, adapter_id: int, rows: list[Indices], start: int | None, state: Any
    ) -> tuple[Iterator[torch.Tensor], Any]:
        if state is None:
            state = make_prompt_cache(self._model)
            for cache in state:
                if type(cache) in (KVCache, RotatingKVCache):
                    cache.step = 1  # a snapshot needs no room to grow
        return self._run(tokens, state, np.full(tokens.size, adapter_id), rows), state

    def run_packed(self, packed: Packed, rows: list[Indices]) -> Iterator[torch.Tensor]:
        step = Step(packed)
        caches = [PoolCache(self._pool, i, _window(c), step) for i, c in enumerate(self._caches)]
        logits = self._run(packed.tokens[None], caches, packed.adapter_ids, rows)
        if not self._pool:
            raise UnsupportedModelError("it keeps no keys and values")
        mx.eval(list(self._pool.values()))
        return logits

    def pool_bytes(self) -> int:
        return sum(array.nbytes for layer in self._pool.values() for array in layer)

    def release_pool(self) -> None:
        self._pool.clear()

    def join(self, arrays: list[Any]) -> Any:
        return mx.concatenate(arrays)

    def separate(self, array: Any) -> list[Any]:
        rows = [array[mx.array([i])] for i in range(array.shape[0])]  # a slice would be a view
        mx.async_eval(rows)
        return rows

    def find_linear(self, name: str) -> tuple[str, int, int] | None:
        if name not in self._modules:  # mlx-lm renames the outermost modules of some families
            tail = "." + name.partition(".")[2]
            matches = [own for own in self._modules if own.endswith(tail)]
            if len(matches) != 1:
                return None
            name = matches[0]
        layer = self._modules[name]
        if isinstance(layer, nn.QuantizedLinear):
            return name, layer.scales.shape[1] * layer.group_size, layer.weight.shape[0]
        if isinstance(layer, nn.Linear):
            return name, layer.weight.shape[1], layer.weight.shape[0]
        return None

    def adapt(self, name: str) -> None:
        intercept(self._modules[name], functools.partial(_adapted, self.adapters, name))

    def upload(self, name: str, weight: torch.Tensor) -> Any:
        return mx.array(weight.numpy())

    def close(self) -> None:
        self.adapters.loaded.clear()
        for module in self._modules.values():
            dict.clear(module)  # an intercepted module is part of a cycle
        mx.clear_cache()

    def _run(
        self, tokens: Indices, caches: list[Any], adapter_ids: Indices, rows: list[Indices]
    ) -> Iterator[torch.Tensor]:
        """Call the model once per chunk of rows. Only the first call runs its layers.

        Going through the model's own `__call__` keeps whatever it does to its logits.
        """
        ids = _array(tokens)
        hidden = None

        def call(chunk: Indices) -> Any:
            nonlocal hidden

            def select(states: Any) -> Any:
                self.adapters.route(adapter_ids[chunk])
                return _rows(states, chunk)[None]

            self.adapters.route(adapter_ids)
            self._hidden, self._select = hidden, select if self.split_head else None
            try:
                return self._model(ids, cache=caches)
            finally:
                hidden, self._hidden, self._select = self._hidden, None, None

        logits = call(rows[0] if rows else np.zeros(1, dtype=np.int64))
        if hidden is None:
            return (_to_torch(_rows(logits, chunk)) for chunk in rows)
        each = itertools.chain([logits] if rows else [], map(call, rows[1:]))
        return (_to_torch(chunk[0]) for chunk in each)

    def _run_trunk(self, trunk: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._select is None:
            return trunk(*args, **kwargs)
        if self._hidden is None:
            self._hidden = trunk(*args, **kwargs)
        return self._select(self._hidden)


def _context_limit(model: Any) -> int:
    args = getattr(getattr(model, "language_model", model), "args", None)
    for key in ("max_position_embeddings", "n_positions", "max_seq_len"):
        if isinstance(limit := getattr(args, key, None), int) and limit > 0:
            return limit
    return UNLIMITED


def _window(cache: Any) -> int | None:
    if type(cache) is KVCache:
        return None
    if type(cache) is RotatingKVCache and not cache.keep:
        return int(cache.max_size)
    raise UnsupportedModelError(f"it keeps its state in a {type(cache).__name__}")


def _array(indices: Indices) -> Any:
    return mx.array(indices.astype(np.int32))


def _rows(batch: Any, rows: Indices) -> Any:
    return batch.flatten(0, 1)[_array(rows)]


def _to_torch(logits: Any) -> torch.Tensor:
    logits = logits.astype(mx.float32)
    mx.eval(logits)  # an error raised inside NumPy's conversion would end the process
    return torch.from_numpy(np.asarray(logits))


def _adapted(adapters: Adapters, name: str, layer: Callable[[Any], Any], x: Any) -> Any:
    out = layer(x)
    for run, (down, up) in adapters.updates(name, x.shape):
        out[..., run, :] = (out[..., run, :] + x[..., run, :] @ down @ up).astype(out.dtype)
    return out
