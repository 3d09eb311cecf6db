"""Merges the LoRA adapter in a model's own folder into that model's weights, as they are read."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import torch

from .adapter_config import AdapterError, check_peft_config
from .adapter_files import (
    PEFT_PREFIX,
    pair_matrices,
    read_tensors,
    sort_weights,
    why_parameter_differs,
)
from .layer_names import LayerNames
from .locating import read_json

Pairs = Iterable[tuple[str, torch.Tensor]]


class FolderAdapter:
    """An adapter that was saved beside its model, where transformers applies it at loading.

    Args:
        folder: The folder of both.
        family: The `model_type` of the model's config.
        has_tied_head: Whether the model's output layer is its input embedding.
    """

    def __init__(self, folder: Path, family: str, has_tied_head: bool) -> None:
        config = read_json(folder / "adapter_config.json")
        check_peft_config(config)
        matrices, self._parameters = sort_weights(read_tensors(folder))
        self._factors = pair_matrices(config, matrices)
        # These keep their weight as [inputs, outputs], as do GPT-2's `Conv1D` layers.
        self._embeddings = {
            key.removeprefix(PEFT_PREFIX).removesuffix(".lora_embedding_A")
            for key in matrices
            if key.endswith(".lora_embedding_A")
        }
        # peft's `fan_in_fan_out` can't tell, as it is for its last layer.
        self._is_conv1d = family in ("gpt2", "jais")
        if has_tied_head and (self._embeddings or any("lm_head" in n for n in self._factors)):
            raise AdapterError("it adapts the embedding or the output layer, and the two are tied")
        self._names = LayerNames(self._factors), LayerNames(self._parameters)
        self._unmet = set(self._factors)
        self._unchecked = {n for n in self._parameters if not (has_tied_head and "lm_head" in n)}

    def merged(self, weights: Pairs, dtype: torch.dtype) -> Iterator[tuple[str, torch.Tensor]]:
        """A checkpoint's tensors, with the adapter's change added and rounded to `dtype`."""
        layers, parameters = self._names
        for name, tensor in weights:
            if name.startswith(PEFT_PREFIX):  # without an index, a loader reads every file
                continue
            if (whole := parameters.find(name)) in self._unchecked:
                if reason := why_parameter_differs(name, self._parameters[whole], tensor):
                    raise AdapterError(reason)
                self._unchecked.remove(whole)
            layer_name, _, attribute = name.rpartition(".")
            if attribute == "weight" and (layer := layers.find(layer_name)):
                tensor = self._with_change(layer, tensor).to(dtype)
                self._unmet.discard(layer)
            yield name, tensor

    def check_merged(self) -> None:
        """Raise if the weights that `merged` has seen lacked one that the adapter has."""
        if left := self._unmet | self._unchecked:
            raise AdapterError(f"the checkpoint has no unquantised weight for {min(left)!r}")

    def _with_change(self, layer: str, weight: torch.Tensor) -> torch.Tensor:
        if not weight.is_floating_point() or weight.element_size() < 2:
            raise AdapterError(f"{layer!r} is quantised, so nothing can be added to its weight")
        down, up = (matrix.to(weight.device) for matrix in self._factors[layer])
        is_transposed = layer in self._embeddings or (self._is_conv1d and "lm_head" not in layer)
        left, right = (down, up) if is_transposed else (up.T, down.T)
        if weight.shape != (len(left), right.shape[1]):
            raise AdapterError(f"its matrices for {layer!r} have the wrong shape")
        return torch.addmm(weight.float(), left, right)
