"""Reads a LoRA adapter from a folder, or from a model that peft is training."""

import json
import math
import os
import re
import weakref
from pathlib import Path
from typing import Any

import torch
from torch import nn

from .._schedule.engine import SavedAdapter
from .adapter_config import AdapterError
from .adapter_files import PEFT_PREFIX, read_tensors
from .layer_names import is_for_other_media
from .locating import read_json
from .weights.names import is_adapter_weight, is_unused, unwrapped
from .weights.pairs import copy_pairs

AdapterSource = str | os.PathLike[str] | nn.Module

# The weights that an image's embeddings don't depend on. Projectors have too many names to list.
_NOT_FOR_IMAGES = re.compile(
    r"(^|\.)(language_model|text_model|lm_head)\.|audio"
    r"|^(base_model\.|model\.)*(layers|embed_tokens|norm)\."
)


def read_adapter(source: AdapterSource) -> SavedAdapter:
    if isinstance(source, nn.Module):
        return _copy_from_model(source)
    if not isinstance(source, str | os.PathLike):
        raise TypeError(f"an adapter is a folder or a PeftModel, not a {type(source).__name__}")
    path = Path(source).expanduser()
    if not (config := path / "adapter_config.json").is_file():
        raise ValueError(
            f"no LoRA adapter at {str(path)!r}: give the folder with adapter_config.json that "
            "peft's save_pretrained or huggingface_hub.snapshot_download made"
        )
    settings, tensors = read_json(config), read_tensors(path)
    return SavedAdapter(settings, tensors, adapts_images=_adapts_images(tensors))


def applies_lora_weight(model: nn.Module, weight: torch.Tensor) -> bool:
    """Whether a model's own peft layers apply the adapter that this weight belongs to."""
    return any(
        layer.merged or (not layer.disable_adapters and name.split(".")[1] in layer.active_adapters)
        for layer in _lora_layers(model)
        for name, parameter in layer.named_parameters()
        if parameter is weight
    )


def applies_lora(model: nn.Module) -> bool:
    """Whether a model has peft layers that are turned on."""
    return not all(layer.disable_adapters for layer in _lora_layers(model))


def shares_lora(one: nn.Module, other: nn.Module) -> bool:
    """Whether two models have a peft layer in common."""
    return not set(_lora_layers(one)).isdisjoint(_lora_layers(other))


def disabled_lora_weights(model: nn.Module) -> set[int]:
    """The ids of the weights of adapters that peft has turned off."""
    layers = (layer for layer in _lora_layers(model) if layer.disable_adapters)
    return {id(w) for layer in layers for name, w in layer.named_parameters() if "lora_" in name}


def _copy_from_model(wrapped: nn.Module) -> SavedAdapter:
    """What `save_pretrained` would write of the active adapter, and any other trained weights."""
    model: Any = next((m for m in wrapped.modules() if _holds_peft_config(m)), None)
    if model is None:
        raise ValueError(
            f"this {type(wrapped).__name__} has no peft adapter; for a model's own weights, use "
            "update_weights"
        )
    from peft import get_peft_model_state_dict

    active = model.active_adapters
    active = active() if callable(active) else active  # after transformers' own `add_adapter`
    if len(active) != 1:
        raise ValueError(f"the model's active adapters are {active}; choose one with set_adapter")
    (name,) = active
    _check_layers(model, name)
    config = json.loads(json.dumps(model.peft_config[name].to_dict(), default=_as_json))
    tensors = get_peft_model_state_dict(model, adapter_name=name, save_embedding_layers=False)
    own = dict(model.named_parameters())
    tensors |= {
        key: weight
        for key, weight in own.items()
        if weight.requires_grad and not is_adapter_weight(key) and ".modules_to_save." not in key
    }
    named = {_saved_name(key): tensor for key, tensor in tensors.items()}
    copies = copy_pairs(named, lambda k: is_for_other_media(k) or not is_unused(k)) if named else {}
    origin = next((w for key, w in own.items() if ".lora_" in key and name in key.split(".")), None)
    reference = None if origin is None else weakref.ref(origin)
    return SavedAdapter(config, copies, reference, _adapts_images(copies))


def _adapts_images(tensors: dict[str, torch.Tensor]) -> bool:
    """A LoRA that has only been trained on text still has zeros as each B there."""
    return any(
        ".lora_B." not in key or tensor.any()
        for key, tensor in tensors.items()
        if not _NOT_FOR_IMAGES.search(key) and ".lora_A." not in key
    )


def _holds_peft_config(module: nn.Module) -> bool:
    """Wrappers such as `torch.compile`'s pass the attribute on, but do not have it themselves."""
    return "peft_config" in vars(module) or hasattr(type(module), "peft_config")


def _saved_name(key: str) -> str:
    """A key without what wrappers add. peft's `base_layer` stays, as it numbers experts' LoRAs."""
    return PEFT_PREFIX + ".base_layer.".join(map(unwrapped, key.split(".base_layer.")))


def _as_json(value: object) -> object:
    return sorted(value) if isinstance(value, set) else str(value)


def _lora_layers(model: nn.Module) -> list[Any]:
    return [layer for layer in model.modules() if "lora_A" in layer._modules]


def _check_layers(model: nn.Module, name: str) -> None:
    for layer in _lora_layers(model):
        if layer.merged:
            raise ValueError("an adapter is merged into this model; call unmerge_adapter() first")
        if name in layer.scaling:
            divisor = math.sqrt(layer.r[name]) if layer.use_rslora.get(name) else layer.r[name]
            if not math.isclose(layer.scaling[name], layer.lora_alpha[name] / divisor):
                raise AdapterError("it has been rescaled, so its config no longer describes it")
