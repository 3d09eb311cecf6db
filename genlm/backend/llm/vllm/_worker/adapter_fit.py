"""Whether an adapter fits the model. vLLM skips weights it cannot place, and pads small ones."""

from typing import Any

import torch

from ..._checkpoints.adapter_config import Verdict
from ..._checkpoints.adapter_files import sort_weights, why_parameter_differs
from ..._checkpoints.layer_names import LayerNames
from .. import _internals
from .adapter_store import AdapterStore


def add_adapter(
    model_runner: Any,
    store: AdapterStore,
    adapter_id: int,
    config: str,
    tensors: dict[str, torch.Tensor],
) -> Verdict:
    """Load an adapter. Errors are returned: raising would leave the other ranks' replies unread."""
    try:
        matrices, parameters = sort_weights(tensors)
        store.add(adapter_id, config, matrices)
        model_runner.add_lora(_internals.lora_request(adapter_id))
        manager = _internals.adapter_manager(model_runner)
        error, unplaced = _inspect(manager, adapter_id)
        differs, absent = _compare_parameters(manager.model, parameters)
        return error or differs, unplaced + absent
    except Exception as error:  # noqa: BLE001 - vLLM's loaders raise all kinds
        return f"{type(error).__name__}: {error}", []


def _inspect(manager: Any, adapter_id: int) -> Verdict:
    """Check the LoRA matrices of an adapter that has just been loaded."""
    loras = manager.get_adapter(adapter_id).loras
    for name in loras.keys() & manager.modules.keys():
        if not _fits(name, loras[name], _base_layer(manager.model, name)):
            return f"its matrices for {name!r} have the wrong shape", []
    # The several matrices of a mixture's experts are kept under the mixture's name.
    placed = manager.modules.keys()
    return None, [
        n for n in loras if n not in placed and n.removesuffix(".base_layer") not in placed
    ]


def _compare_parameters(model: Any, parameters: dict[str, torch.Tensor]) -> Verdict:
    """Check that the embedding and output layers that peft saved whole are the model's own."""
    if not parameters:
        return None, []
    names = LayerNames(name for name, _ in model.named_modules(remove_duplicate=False))
    absent = []
    for name, saved in parameters.items():
        layer_name, _, attribute = name.rpartition(".")
        layer = _base_layer(model, own) if (own := names.find(layer_name)) else None
        if getattr(layer, attribute, None) is None:  # another pipeline stage may have it
            absent.append(name)
            continue
        weight = None
        if getattr(layer, "org_vocab_size", None) == len(saved):
            ids = _internals.vocabulary_shard(layer)
            saved, weight = saved[ids.start : ids.stop], getattr(layer, attribute)[: len(ids)]
        if reason := why_parameter_differs(name, saved, weight):
            return reason, []
    return None, absent


def _base_layer(model: Any, name: str) -> Any:
    layer = model.get_submodule(name)
    return getattr(layer, "base_layer", layer)


def _fits(name: str, lora: Any, layer: Any) -> bool:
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
