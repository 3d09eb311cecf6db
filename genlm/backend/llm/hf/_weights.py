"""Writes new weights into a transformers model."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from .._front.weights import Weights, load_checkpoint, match_weights, own_weights
from . import _traits


def prepare_update(model: Any, source: Path | Weights) -> Callable[[], None]:
    """Check the weights, and return the function that writes them."""
    inner = _traits.find_language_model(model)
    if not _traits.is_plain(inner):
        raise ValueError("a quantised or offloaded model's weights can't be updated; load it again")
    if isinstance(source, Path):
        source = own_weights(load_checkpoint(source, type(inner), inner.config, dtype=inner.dtype))
    own = own_weights(inner)
    matched = match_weights(own, source)
    # One weight's new value may be another's old one.
    in_use = {weight.data_ptr() for weight in own.values()}
    for name, tensor in matched.items():
        if tensor.data_ptr() in in_use and tensor.data_ptr() != own[name].data_ptr():
            matched[name] = tensor.clone()

    @torch.no_grad()
    def write() -> None:
        for name, tensor in matched.items():
            own[name].copy_(tensor)

    return write
