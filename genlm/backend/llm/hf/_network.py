"""A transformers model as a `Network`."""

import copy
import functools
import inspect
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from .._local.kv.tree import Indices
from .._local.lora import Adapters
from .._local.network import PROBE_ERRORS, Network, Packed, UnsupportedModelError
from . import _traits
from ._attention import IMPLEMENTATION, Pool, Step, current_step
from ._module_copy import make_twin
from ._prepack import prepack

_CACHE_NAMES = ("past_key_values", "cache_params", "state")


class TorchNetwork(Network):
    array_type = torch.Tensor

    def __init__(self, model: Any, prepack_weights: bool) -> None:
        self._model: Any
        self._model, configs = make_twin(getattr(model, "_orig_mod", model))
        self._inner = _unwrapped(self._model)
        config = self._inner.config.get_text_config(decoder=True)
        self.adapters = Adapters()
        self.max_context_length = _traits.context_limit(config)
        self.stable_length = _traits.stable_length(config)
        self.tolerance = _traits.tolerance(model)
        self.default_kv_bytes = _traits.spare_bytes(model) or self.default_kv_bytes
        embeddings = self._inner.get_input_embeddings()
        self.num_embeddings = getattr(embeddings, "num_embeddings", None) or config.vocab_size
        self._device = _device_of(embeddings)
        if all(parameter.device.type == "cpu" for parameter in model.parameters()):
            self.lazy_bytes = self.default_kv_bytes
            self.default_step_size = 512  # larger activations come from the OS for every layer
        self._fastest_mode = torch.inference_mode if _traits.is_plain(model) else torch.no_grad
        self._pool: Pool = []
        self._prepacked = prepack(self._model) if prepack_weights else []
        self._own_attention = [(c, c._attn_implementation) for c in configs]
        self._packing = False
        # transformers' sdpa attention leaves out the cap, and rows must match the model's own.
        self._softcaps = config._attn_implementation != "sdpa"
        for each in configs:
            each.output_hidden_states = each.output_attentions = False
        self._trunk_output: Any = None
        self._select: Callable[[torch.Tensor], torch.Tensor] | None = None
        if (trunk := self._inner.get_decoder()) is not self._inner:
            trunk.forward = functools.partial(self._run_trunk, trunk.forward)
        parameters = inspect.signature(type(self._inner).forward).parameters
        self._cache_name = next((n for n in _CACHE_NAMES if n in parameters), _CACHE_NAMES[0])
        self._takes_positions = "position_ids" in parameters and self._counts_from_zero()
        self._not_packed = _traits.why_not_packed(self._inner, config)
        if not self._takes_positions:
            self._not_packed = "it can't be told the positions of its tokens"

    def reference(self, tokens: Indices, **inputs: Any) -> torch.Tensor:
        self._set_packing(False)
        ids = self._tensor(tokens[None])
        self.adapters.route(np.zeros_like(tokens))
        logits: torch.Tensor = self._model(ids, use_cache=False, return_dict=True, **inputs).logits
        return logits[0]

    def run_batch(
        self, tokens: Indices, adapter_id: int, rows: list[Indices], start: int | None, state: Any
    ) -> tuple[Iterator[torch.Tensor], Any]:
        self._set_packing(False)
        inputs = {"input_ids": self._tensor(tokens), "use_cache": start is not None}
        if state is not None:
            inputs[self._cache_name] = state
        if start and self._takes_positions:
            positions = np.arange(start, start + tokens.shape[1])
            inputs["position_ids"] = self._tensor(np.tile(positions, (len(tokens), 1)))
        logits, output = self._run(inputs, np.full(tokens.size, adapter_id), rows)
        return logits, output.get(self._cache_name)

    def run_packed(self, packed: Packed, rows: list[Indices]) -> Iterator[torch.Tensor]:
        if self._not_packed:
            raise UnsupportedModelError(self._not_packed)
        self._set_packing(True)
        ids = self._tensor(packed.tokens[None])
        inputs = {
            "input_ids": ids,
            "position_ids": self._tensor(packed.positions[None]),
            "attention_mask": torch.ones_like(ids),  # or jumps in position would be masked
            "use_cache": False,
        }
        step = Step(packed, self._pool, self._softcaps)
        token = current_step.set(step)
        try:
            with self._fastest_mode():
                logits, _ = self._run(inputs, packed.adapter_ids, rows)
        finally:
            current_step.reset(token)
        if not step.calls or step.calls != len(self._pool):
            raise UnsupportedModelError("it does not use transformers' attention interface")
        return logits

    def pool_bytes(self) -> int:
        return sum(keys.nbytes + values.nbytes for keys, values in self._pool)

    def release_pool(self) -> None:
        self._pool.clear()

    def join(self, arrays: list[Any]) -> torch.Tensor:
        return torch.cat(arrays)

    def separate(self, array: Any) -> list[Any]:
        return [row.clone() for row in array.split(1)]

    def find_linear(self, name: str) -> tuple[str, int, int] | None:
        try:
            layer = self._inner.get_submodule(name)
        except AttributeError:
            return None
        if isinstance(layer, Conv1D):
            return name, layer.nx, layer.nf
        if hasattr(layer, "in_features") and hasattr(layer, "out_features"):
            return name, layer.in_features, layer.out_features
        return None

    def adapt(self, name: str) -> None:
        layer = self._inner.get_submodule(name)
        layer.forward = functools.partial(_adapted, layer.forward, self.adapters, name)

    def upload(self, name: str, weight: torch.Tensor) -> torch.Tensor:
        return weight.to(_device_of(self._inner.get_submodule(name)))

    def refresh(self) -> None:
        for layer in self._prepacked:
            layer.refresh()

    def close(self) -> None:
        self._prepacked.clear()
        self.adapters.loaded.clear()
        for module in list(self._model.modules()):
            vars(module).clear()  # a replaced `forward` makes a cycle

    def _tensor(self, array: Indices) -> torch.Tensor:
        return torch.from_numpy(array).to(self._device)

    @torch.no_grad()
    def _counts_from_zero(self) -> bool:
        tokens = np.arange(3, 7) % self.num_embeddings
        try:
            told = self.reference(tokens, position_ids=self._tensor(np.arange(4)[None]))
        except PROBE_ERRORS:
            return False
        return torch.allclose(told, self.reference(tokens), rtol=1e-4, atol=1e-5)

    def _set_packing(self, packing: bool) -> None:
        if packing != self._packing:
            self._packing = packing
            for config, own in self._own_attention:
                config._attn_implementation_internal = IMPLEMENTATION if packing else own

    def _run(
        self, inputs: dict[str, Any], adapter_ids: Indices, rows: list[Indices]
    ) -> tuple[Iterator[torch.Tensor], Any]:
        """Call the model once per chunk of rows. Only the first call runs its layers.

        Going through the model's own `forward` keeps whatever it does to its logits.
        """
        trunk_output = None

        def call(chunk: Indices) -> Any:
            nonlocal trunk_output

            def select(hidden: torch.Tensor) -> torch.Tensor:
                self.adapters.route(adapter_ids[chunk])
                return _rows(hidden, chunk)[None]

            self.adapters.route(adapter_ids)
            self._trunk_output, self._select = trunk_output, select if self.split_head else None
            try:
                return self._model(**inputs, return_dict=True)
            finally:
                trunk_output, self._trunk_output, self._select = self._trunk_output, None, None

        output = call(rows[0] if rows else np.zeros(1, dtype=np.int64))
        if trunk_output is None:
            return (_rows(output.logits, chunk) for chunk in rows), output
        first = [output.logits[0]] if rows else []
        return itertools.chain(first, (call(chunk).logits[0] for chunk in rows[1:])), output

    def _run_trunk(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._select is None:
            return forward(*args, **kwargs)
        if self._trunk_output is None:
            self._trunk_output = forward(*args, **kwargs)
        output = copy.copy(self._trunk_output)
        output["last_hidden_state"] = self._select(output["last_hidden_state"])
        return output


def _unwrapped(model: Any) -> Any:
    """The transformers model inside a peft one."""
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def _device_of(module: nn.Module) -> torch.device:
    device = next(itertools.chain(module.parameters(), module.buffers())).device
    if device.type == "meta":  # offloaded by accelerate, which brings it in for each call
        hook = getattr(module, "_hf_hook", None)
        return torch.device(getattr(hook, "execution_device", None) or "cpu")
    return device


def _rows(batch: torch.Tensor, rows: Indices) -> torch.Tensor:
    return batch.flatten(0, 1).index_select(0, torch.from_numpy(rows).to(batch.device))


def _adapted(
    forward: Callable[..., torch.Tensor],
    adapters: Adapters,
    name: str,
    x: torch.Tensor,
    *args: Any,
    **kwargs: Any,
) -> torch.Tensor:
    out = forward(x, *args, **kwargs)
    for run, (down, up) in adapters.updates(name, x.shape):
        update = x[..., run, :].to(down) @ down @ up
        out[..., run, :] += update.to(out.device)
    return out
