"""Writes new weights into a transformers model."""

import torch

from .._checkpoints.weights.folder import Settings
from .._checkpoints.weights.layout import Layout
from .._checkpoints.weights.pairs import WeightSource
from .._front.weight_updates import Write
from . import _traits


def prepare_update(model: torch.nn.Module, source: WeightSource, as_saved: Settings) -> Write:
    """Check the weights, and return the function that writes them."""
    inner = _traits.find_language_model(model)
    if not _traits.is_plain(inner):
        raise ValueError(
            "the weights of a quantised, offloaded or GGUF model can't be updated; load it again"
        )
    layout = Layout(inner, inner.dtype, as_saved)
    weights = layout.read(source, _traits.spare_bytes(inner) or 0)

    @torch.inference_mode()  # the model may have been made in that mode
    def write() -> None:
        for name, tensor in weights:
            layout.own[name].copy_(tensor)

    return write
