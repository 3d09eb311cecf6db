"""Finds the layers and weights of an mlx-lm model by the names that an adapter gives them."""

import mlx.core as mx
import numpy as np
import torch
from mlx import nn

from .._checkpoints.layer_names import LayerNames

TIED_HEAD = "lm_head"  # which such a model lacks: it calls its embedding's `as_linear`
_HALF_DTYPES = ((mx.float16, torch.float16), (mx.bfloat16, torch.bfloat16))


class Layers:
    """A model's modules.

    Attributes:
        embedding_name: That of the input embedding, or empty if there is none.
    """

    def __init__(self, modules: dict[str, nn.Module], num_embeddings: int) -> None:
        self._modules = modules
        self._names = LayerNames(modules)
        embeddings = (
            name
            for name, module in modules.items()
            if isinstance(module, nn.Embedding | nn.QuantizedEmbedding)
            and module.weight.shape[0] == num_embeddings
        )
        self.embedding_name = min(embeddings, key=len, default="")

    def find_layer(self, name: str) -> tuple[str, int, int] | None:
        """As `Network.find_layer`."""
        if (own := self._own_name(name)) is None:
            return None
        layer = self._modules[own]
        if isinstance(layer, nn.QuantizedLinear | nn.QuantizedEmbedding):
            rows, columns = layer.weight.shape[0], layer.scales.shape[1] * layer.group_size
        elif isinstance(layer, nn.Linear | nn.Embedding):
            rows, columns = layer.weight.shape
        else:
            return None
        if isinstance(layer, nn.Linear | nn.QuantizedLinear):
            return own, columns, rows
        if own != self.embedding_name:
            return None
        return (TIED_HEAD, columns, rows) if _is_head(name) else (own, rows, columns)

    def find_parameter(self, name: str) -> torch.Tensor | None:
        layer, _, attribute = name.rpartition(".")
        own = self._own_name(layer)
        found = self._modules[own].get(attribute) if own else None
        return None if found is None else to_torch(found).to(torch_dtype(found))

    def _own_name(self, name: str) -> str | None:
        if own := self._names.find(name):
            return own
        if _is_head(name):
            return self.embedding_name or None
        tail = "." + name.partition(".")[2]  # mlx-lm renames the outermost module of some families
        matches = [own for own in self._modules if own.endswith(tail)]
        return matches[0] if len(matches) == 1 else None


def torch_dtype(array: mx.array) -> torch.dtype:
    return next((theirs for ours, theirs in _HALF_DTYPES if array.dtype == ours), torch.float32)


def to_torch(array: mx.array) -> torch.Tensor:
    """The array in float32."""
    array = array.astype(mx.float32)
    mx.eval(array)  # an error raised inside NumPy's conversion would end the process
    return torch.from_numpy(np.asarray(array))


def _is_head(name: str) -> bool:
    return name.rpartition(".")[2] == TIED_HEAD
