"""Finds the model's own name for a weight that a trainer or a checkpoint names otherwise."""

from __future__ import annotations

import copy
import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple

import torch

from ..layer_names import LayerNames, is_for_other_media
from .pairs import Tensors

if TYPE_CHECKING:
    from transformers import PreTrainedModel
    from transformers.core_model_loading import WeightConverter

# What DataParallel, torch.compile, FSDP, activation checkpointing, peft and TRL add to a name.
_WRAPPERS = re.compile(
    r"^(module\.|_orig_mod\.|_fsdp_wrapped_module\.|pretrained_model\.|base_model\.model\.)+"
    r"|(?<=\.)(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module|base_layer)\."
)
_TRAINED_COPY = re.compile(r"(?<=\.)modules_to_save\.[^.]+\.")  # peft's, beside `original_module`
_UNUSED = re.compile(
    r"^(v_head|value_head)\.|\.original_module\.|rotary_emb\.inv_freq$|(^|\.)position_ids$"
    r"|\.(attn|attention)\.(masked_)?bias$"
)
_ADAPTER = re.compile(r"\.(lora_|trainable_tokens_)")


class Target(NamedTuple):
    """Where a given tensor belongs."""

    name: str  # the model's own
    # If the tensor is stored in another form, as when a checkpoint has each expert apart:
    converter: WeightConverter | None = None
    pattern: str = ""  # which of the converter's sources the tensor is


def unwrapped(name: str) -> str:
    return _WRAPPERS.sub("", name)


def is_adapter_weight(name: str) -> bool:
    return _ADAPTER.search(name) is not None


def is_unused(name: str) -> bool:
    """Whether a model that has no such weight computes the same rows of text without it."""
    return _UNUSED.search(name) is not None or is_for_other_media(name)


class WeightNames:
    """Matches names with a transformers model's `own` weights, and converts to its saved form."""

    def __init__(self, model: PreTrainedModel, own: Mapping[str, torch.Tensor]) -> None:
        from transformers import conversion_mapping, core_model_loading

        self._model, self._own = model, own
        self._loading = core_model_loading
        self._any_prefix = LayerNames(own)
        transforms = conversion_mapping.get_model_conversion_mapping(model)
        self._converters = [t for t in transforms if hasattr(t, "operations")]
        self._renamings = [t for t in transforms if not hasattr(t, "operations")]
        self._ignored = model._keys_to_ignore_on_load_unexpected or ()

    def find(self, given: str, shape: torch.Size | None = None) -> Target | None:
        """The tensor's place, or None if it is not needed. Raises `ValueError` if it has none."""
        name = unwrapped(given)
        if name in self._own and shape in (None, self._own[name].shape):
            return Target(name)
        if ".original_module." in name and name not in self._own:
            return None
        name = name if name in self._own else _TRAINED_COPY.sub("", name)
        # The second is for a text-only name of a multimodal model's weight.
        for candidate in (name, re.sub(r"^model\.", "model.language_model.", name)):
            renamed, pattern = self._loading.rename_source_key(
                candidate, self._renamings, self._converters
            )
            if own := self._any_prefix.find(renamed):
                converters = (c for c in self._converters if pattern in c.source_patterns)
                return Target(own, next(converters), pattern) if pattern else Target(own)
        if own := self._any_prefix.find(name):
            return Target(own)
        if is_unused(name) or any(re.search(pattern, name) for pattern in self._ignored):
            return None
        raise ValueError(f"the model has no weight named {given!r}{_remedy(name)}")

    def convert(self, parts: list[tuple[str, Target, torch.Tensor]]) -> Tensors:
        """Some of the model's own weights, from the saved tensors that make them up."""
        _, (name, converter, _), tensor = parts[0]
        if converter is None:
            return {name: tensor}
        converter = copy.deepcopy(converter)
        for given, target, tensor in parts:
            converter.add_tensor(name, given, target.pattern, tensor)
        result = converter.convert(name, model=self._model, config=self._model.config)
        converted = result[0] if isinstance(result, tuple) else result  # as in transformers 5.0
        return {k: v[0] if isinstance(v, list) else v for k, v in converted.items()}

    def as_saved(self, weights: Tensors) -> Tensors:
        """The model's own weights, with the names and shapes that `save_pretrained` gives them."""
        return dict(self._loading.revert_weight_conversion(self._model, weights))


def _remedy(name: str) -> str:
    if is_adapter_weight(name):
        return (
            ". It is an adapter's: call merge_adapter() and leave out the adapter's own weights, "
            "or save the adapter and give it to add_new_lora"
        )
    if "flat_param" in name:
        return ". FSDP has flattened them; yield the weights inside FSDP.summon_full_params"
    if re.search(r"scale|qweight|qzeros|absmax|quant_|_packed|_blocks$|SCB$", name):
        return ". If these weights are quantised, dequantise them first"
    return ""
