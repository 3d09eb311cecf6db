"""A transformers cache that keeps recurrent layers' state, and leaves KV to the pool."""

import torch
from transformers import DynamicCache, PreTrainedConfig

from .._local.network import UnsupportedModelError

# Others, such as those of compressed attention, act on lengths that a short probe never reaches.
_ATTENTION_LAYERS = {"DynamicLayer", "DynamicSlidingWindowLayer"}
_RECURRENT_LAYERS = {"LinearAttentionLayer", "LinearAttentionAndFullAttentionLayer"}


class RecurrentCache(DynamicCache):
    def __init__(self, config: PreTrainedConfig) -> None:
        super().__init__(config=config)
        kinds = {type(layer).__name__ for layer in self.layers}
        if not kinds & _RECURRENT_LAYERS or kinds - _RECURRENT_LAYERS - _ATTENTION_LAYERS:
            raise UnsupportedModelError("its cache is not one of recurrent and attention layers")

    def update(
        self, keys: torch.Tensor, values: torch.Tensor, *_: object, **__: object
    ) -> tuple[torch.Tensor, torch.Tensor]:
        return keys, values
