"""Reads the weights in a LoRA folder that peft or mlx-lm wrote."""

import math
import re
from collections.abc import Callable
from pathlib import Path
from pickle import UnpicklingError
from typing import Any, Generic, NamedTuple, TypeVar

import torch

from .._schedule.engine import SavedAdapter
from .adapter_config import AdapterError, check_peft_config
from .layer_names import is_for_other_media

Matrix = TypeVar("Matrix")

PEFT_PREFIX = "base_model.model."
_PEFT_KEY = re.compile(r"base_model\.model\.(.+)\.lora_(?:([AB])\.weight|embedding_([AB]))")
_MLX_KEY = re.compile(r"(.+)\.lora_([ab])")
WEIGHT_FILES = ("adapter_model.safetensors", "adapters.safetensors", "adapter_model.bin")


class Factors(NamedTuple, Generic[Matrix]):
    """A layer's output gains `x @ down @ up`. For an embedding, `x` is one-hot."""

    down: Matrix  # [inputs, rank]
    up: Matrix  # [rank, outputs], scaled


class SavedWeights(NamedTuple):
    """An adapter's tensors for the layers that text passes through."""

    matrices: dict[str, torch.Tensor]  # LoRA's, by their key in the file
    # Whole parameters, by name. peft saves an adapted embedding or output layer, trained or not.
    parameters: dict[str, torch.Tensor]


def sort_weights(tensors: dict[str, torch.Tensor]) -> SavedWeights:
    weights = SavedWeights({}, {})
    for key, tensor in tensors.items():
        if is_for_other_media(key):
            continue
        if ".lora_" in key:
            weights.matrices[key] = tensor
        else:
            weights.parameters[key.removeprefix(PEFT_PREFIX).replace(".base_layer.", ".")] = tensor
    if not weights.matrices:
        raise AdapterError("it holds no LoRA weights for the text model")
    return weights


def pair_matrices(
    config: dict[str, Any], matrices: dict[str, torch.Tensor]
) -> dict[str, Factors[torch.Tensor]]:
    """Float32 factors by layer name."""
    from_mlx = "lora_parameters" in config
    halves: dict[str, dict[str, torch.Tensor]] = {}
    for key, tensor in matrices.items():
        match = (_MLX_KEY if from_mlx else _PEFT_KEY).fullmatch(key)
        if match is None or tensor.ndim != 2:
            raise AdapterError(f"{key!r} is not a LoRA matrix of a linear or embedding layer")
        half = (match[2] or match[3]).lower()
        halves.setdefault(match[1], {})[half] = (tensor if from_mlx else tensor.T).float()
    layers = {}
    for name, pair in halves.items():
        if len(pair) != 2 or pair["a"].shape[1] != pair["b"].shape[0]:
            raise AdapterError(f"the two matrices of {name!r} are not a pair")
        rank = len(pair["b"])
        scale = config["lora_parameters"]["scale"] if from_mlx else _peft_scale(config, name, rank)
        layers[name] = Factors(pair["a"].contiguous(), (pair["b"] * scale).contiguous())
    return layers


def checked_factors(
    saved: SavedAdapter, find_parameter: Callable[[str], torch.Tensor | None]
) -> dict[str, Factors[torch.Tensor]]:
    """An adapter's factors by layer name. Raises if it would change the model in any other way."""
    if "lora_parameters" not in saved.config:  # which is mlx-lm's format
        check_peft_config(saved.config)
    matrices, parameters = sort_weights(saved.tensors)
    for name, whole in parameters.items():
        if reason := why_parameter_differs(name, whole, find_parameter(name)):
            raise AdapterError(reason)
    return pair_matrices(saved.config, matrices)


def why_parameter_differs(name: str, saved: torch.Tensor, own: torch.Tensor | None) -> str | None:
    """Why a whole parameter in an adapter can't be left out, if it is not the model's `own`."""
    if own is not None and own.is_floating_point() and own.shape == saved.shape:
        # In pieces, since an output layer can take gigabytes of a full accelerator.
        pieces = zip(saved.split(1024), own.split(1024), strict=True)
        if all(torch.allclose(a.to(b), b, rtol=0, atol=1e-7) for a, b in pieces):
            return None
    return (
        f"it holds a whole {name!r} that is not the model's own (from modules_to_save, a trained "
        "bias or saved embeddings; if those were not trained, use save_embedding_layers=False)"
    )


def _peft_scale(config: dict[str, Any], name: str, rank: int) -> float:
    def setting(default: str, patterns: str) -> float:
        for pattern, value in (config.get(patterns) or {}).items():
            if re.fullmatch(rf"(.*\.)?({pattern})", name):
                return float(value)
        return float(config.get(default, 8))

    if setting("r", "rank_pattern") != rank:
        raise AdapterError(f"{name!r} has rank {rank}, which its config does not give it")
    divisor = math.sqrt(rank) if config.get("use_rslora") else rank
    return setting("lora_alpha", "alpha_pattern") / divisor


def read_tensors(path: Path) -> dict[str, torch.Tensor]:
    from safetensors import SafetensorError
    from safetensors.torch import load

    file = next((path / name for name in WEIGHT_FILES if (path / name).is_file()), None)
    if file is None:
        raise ValueError(f"no {WEIGHT_FILES[0]} in {str(path)!r}; save the adapter there again")
    try:
        if file.suffix == ".bin":
            return dict(torch.load(file, map_location="cpu", weights_only=True))
        return load(file.read_bytes())  # not mapped: the file may be saved over
    except (SafetensorError, UnpicklingError, RuntimeError, EOFError) as error:
        raise ValueError(f"could not read {str(file)!r}: {error}") from error
