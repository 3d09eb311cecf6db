"""Refuses a checkpoint that lacks a layer's weights, which vLLM would leave uninitialised."""

from collections.abc import Callable, Iterator

import torch
from torch import nn
from transformers import PreTrainedConfig

from ..._checkpoints.layer_names import is_for_other_media
from .._internals.loading import unquantised_parts

# Models with these settings leave parts of their fused attention weights unused.
_SPARE_PARTS = ("num_kv_shared_layers", "attention_k_eq_v")


@torch.no_grad()
def load_and_check(load: Callable[[], None], model: nn.Module, config: PreTrainedConfig) -> None:
    """Call `load`, and raise `ValueError` if it leaves a weight unwritten.

    Each row is marked first. Checking names would miss one part of a fused weight.
    """
    marked = [(*each, _first_column(each[1]).clone()) for each in _parameters(model)]
    for _, parameter, _, _ in marked:
        _first_column(parameter).fill_(torch.finfo(parameter.dtype).min)
    load()
    whole_only = any(getattr(config, key, None) for key in _SPARE_PARTS)
    in_use = {id(parameter) for parameter in model.parameters()}  # loading may tie or replace one
    missing = []
    for name, parameter, sizes, before in marked:
        if id(parameter) not in in_use or len(parameter) != len(before):
            continue
        column = _first_column(parameter)
        unwritten = column == torch.finfo(column.dtype).min
        column.copy_(before.where(unwritten, column))
        parts = [unwritten] if whole_only or sum(sizes) != len(column) else unwritten.split(sizes)
        if any(len(part) and part.all() for part in parts):
            missing.append(name)
    if missing:
        raise ValueError(
            f"the checkpoint does not match the model: {len(missing)} weights, such as "
            f"{missing[0]!r}, are missing in whole or in part"
        )


def _parameters(model: nn.Module) -> Iterator[tuple[str, torch.Tensor, list[int]]]:
    """Those of the unquantised linear and embedding layers, with the rows of each fused part."""
    for name, parameter in model.named_parameters():
        layer_name, _, attribute = name.rpartition(".")
        if attribute in ("weight", "bias") and not is_for_other_media(name):
            sizes = unquantised_parts(model.get_submodule(layer_name))
            usable = parameter.is_floating_point() and parameter.numel() and not parameter.is_meta
            if sizes is not None and usable:
                yield name, parameter, sizes


def _first_column(parameter: torch.Tensor) -> torch.Tensor:
    column = parameter.data
    while column.ndim > 1:
        column = column[..., 0]
    return column
