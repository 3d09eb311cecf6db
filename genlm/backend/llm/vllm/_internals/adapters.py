"""For the workers: vLLM's manager of LoRA adapters, and the layers that take them."""

import contextlib
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import msgspec
from torch import nn
from vllm.config import LoRAConfig, ModelConfig

from .common import folder_adapter, lora_request

if TYPE_CHECKING:
    from vllm.lora.lora_weights import LoRALayerWeights
    from vllm.v1.worker.gpu_worker import Worker

_WIDEST_HEAD = 258_048  # tokens, that vLLM's LoRA takes


class LoraManager:
    """A worker's loaded adapters. vLLM reads each from the folder that `path_of` gives its id."""

    def __init__(self, worker: "Worker", path_of: Callable[[int], str]) -> None:
        self._runner = worker.model_runner
        manager = self._runner.lora_manager
        load = manager._load_adapter
        manager._load_adapter = lambda request: load(
            msgspec.structs.replace(request, lora_path=path_of(request.lora_int_id))
        )
        self._manager = manager._adapter_manager
        self.model: nn.Module = self._manager.model

    def add(self, adapter_id: int) -> None:
        self._runner.add_lora(lora_request(adapter_id))

    def remove(self, adapter_id: int) -> None:
        self._runner.remove_lora(adapter_id)

    def activate(self, adapter_ids: tuple[int, ...]) -> None:
        """Tell the output layer the adapter of each row that it will see."""
        loras = {lora_request(adapter_id) for adapter_id in set(adapter_ids) if adapter_id}
        self._runner._set_active_loras(adapter_ids, adapter_ids, loras)

    def misshapen_layer(self, adapter_id: int) -> str | None:
        """The name of a layer that a loaded adapter's matrices do not fit, if there is one."""
        loras = self._manager.get_adapter(adapter_id).loras
        names = loras.keys() & self._manager.modules.keys()
        return next((n for n in names if not _fits(n, loras[n], self.base_layer(n))), None)

    def unplaced_layers(self, adapter_id: int) -> list[str]:
        """The layers that a loaded adapter names, and that take no adapter in this worker."""
        placed = self._manager.modules
        # The several matrices of a mixture's experts are kept under the mixture's name.
        return [
            name
            for name in self._manager.get_adapter(adapter_id).loras
            if name not in placed and name.removesuffix(".base_layer") not in placed
        ]

    def base_layer(self, name: str) -> nn.Module:
        """The model's layer of this name, without the wrapper that applies adapters."""
        layer = self.model.get_submodule(name)
        return getattr(layer, "base_layer", layer)


def vocabulary_shard(layer: Any, size: int) -> range | None:
    """The token ids whose rows this rank holds, if the layer has a row for each of `size` ids."""
    if getattr(layer, "org_vocab_size", None) != size:
        return None
    shard = layer.shard_indices
    return range(shard.org_vocab_start_index, shard.org_vocab_end_index)


@contextlib.contextmanager
def merging_folder_adapter(model: Any, config: ModelConfig) -> Iterator[None]:
    """Merge the adapter in a model's folder into what it loads inside this, and ever after."""
    if (adapter := folder_adapter(config)) is not None:
        load_weights = model.load_weights
        model.load_weights = lambda weights: load_weights(adapter.merged(weights, config.dtype))
    yield
    if adapter is not None:
        adapter.check_merged()


def leave_out_wide_head(model: nn.Module, vocab_size: int) -> None:
    """Leave the output layer out of LoRA if vLLM would refuse it, and the whole model with it.

    Call it before the layers are wrapped. An adapter for that layer is then refused.
    """
    for module in model.modules() if vocab_size > _WIDEST_HEAD else ():
        if names := getattr(module, "embedding_modules", None):
            kept = {name: kind for name, kind in names.items() if "lm_head" not in name}
            vars(module)["embedding_modules"] = kept


@contextlib.contextmanager
def spare_lora_slot(config: LoRAConfig) -> Iterator[None]:
    """Give the LoRA layers that are built inside this one more slot, which stays empty.

    vLLM's CPU kernels take a base-model token's slot, -1, for the last one.
    """
    limits = config.max_loras, config.max_cpu_loras
    config.max_loras, config.max_cpu_loras = (limit + 1 for limit in limits)
    try:
        yield
    finally:
        config.max_loras, config.max_cpu_loras = limits


def _fits(name: str, lora: "LoRALayerWeights", layer: Any) -> bool:
    if hasattr(layer, "embedding_dim"):
        widths = (layer.org_vocab_size, layer.embedding_dim)
        inputs, outputs = reversed(widths) if "lm_head" in name else widths
        return bool(lora.lora_a.shape[-1] == inputs and len(lora.lora_b) == outputs)
    if not hasattr(layer, "output_partition_sizes"):  # not a linear layer
        return True
    downs, ups = (m if isinstance(m, list) else [m] for m in (lora.lora_a, lora.lora_b))
    if any(down is not None and down.shape[-1] != layer.input_size for down in downs):
        return False
    sizes = getattr(layer, "output_sizes", None) if len(ups) > 1 else [layer.output_size]
    if layer.tp_size > 1 or len(sizes or ()) != len(ups):  # ranks may repeat key-value heads
        return True
    return all(up is None or len(up) == size for up, size in zip(ups, sizes or (), strict=True))
