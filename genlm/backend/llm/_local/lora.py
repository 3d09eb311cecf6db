"""LoRA adapters: reading them, and knowing which tokens of a pass use which."""

import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from .._seam.adapter_config import AdapterError, check_peft_config, read_config
from .._seam.jobs import BASE_MODEL
from .kv.tree import Indices

_PEFT_KEY = re.compile(r"base_model\.model\.(.+)\.lora_([AB])\.weight")
_MLX_KEY = re.compile(r"(.+)\.lora_([ab])")


class Factors(NamedTuple):
    """A layer's output gains `x @ down @ up`."""

    down: Any  # [inputs, rank]
    up: Any  # [rank, outputs], scaled


def read_adapter(path: Path) -> dict[str, Factors]:
    """Float32 factors by layer name, from a folder that peft or mlx-lm wrote."""
    config = read_config(path)
    from_mlx = "lora_parameters" in config
    if not from_mlx:
        check_peft_config(config)
    halves: dict[str, dict[str, torch.Tensor]] = {}
    for key, tensor in _read_tensors(path).items():
        match = (_MLX_KEY if from_mlx else _PEFT_KEY).fullmatch(key)
        if match is None or tensor.ndim != 2:
            raise AdapterError(f"{key!r} is not a LoRA matrix of a linear layer")
        halves.setdefault(match[1], {})[match[2].lower()] = (
            tensor if from_mlx else tensor.T
        ).float()
    if not halves:
        raise AdapterError("it holds no weights")
    layers = {}
    for name, pair in halves.items():
        if len(pair) != 2 or pair["a"].shape[1] != pair["b"].shape[0]:
            raise AdapterError(f"the two matrices of {name!r} are not a pair")
        rank = len(pair["b"])
        scale = config["lora_parameters"]["scale"] if from_mlx else _peft_scale(config, name, rank)
        layers[name] = Factors(pair["a"].contiguous(), (pair["b"] * scale).contiguous())
    return layers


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


def _read_tensors(path: Path) -> dict[str, torch.Tensor]:
    from safetensors import SafetensorError
    from safetensors.torch import load

    for file in (path / "adapter_model.safetensors", path / "adapters.safetensors"):
        if file.is_file():
            try:
                return load(file.read_bytes())  # not mapped: the file may be saved over
            except SafetensorError as error:
                raise ValueError(f"{str(file)!r} is damaged: {error}") from error
    if (file := path / "adapter_model.bin").is_file():
        return dict(torch.load(file, map_location="cpu", weights_only=True))
    raise ValueError(f"no adapter_model.safetensors in {str(path)!r}; save the adapter there again")


class Adapters:
    """The loaded adapters, and the runs of the current pass's tokens that use each."""

    def __init__(self) -> None:
        self.loaded: dict[int, dict[str, Factors]] = {}
        self.reached: set[str] = set()  # the adapted layers that the model has called
        self._runs: list[tuple[int, slice]] = []
        self._size = 0

    def route(self, adapter_ids: Indices) -> None:
        """Set the adapter of each token that the layers will see next."""
        self._size = len(adapter_ids)
        self._runs = []
        if not adapter_ids.any():
            return
        starts = [0, *(np.flatnonzero(np.diff(adapter_ids)) + 1).tolist()]
        for start, stop in zip(starts, [*starts[1:], self._size], strict=True):
            if adapter_ids[start] != BASE_MODEL:
                run = slice(start, stop) if len(starts) > 1 else slice(None)
                self._runs.append((int(adapter_ids[start]), run))

    def updates(self, name: str, shape: tuple[int, ...]) -> Iterator[tuple[slice, Factors]]:
        """What a layer must add, by slice of the last axis but one of its input."""
        self.reached.add(name)
        for adapter_id, run in self._runs:
            if (factors := self.loaded[adapter_id].get(name)) is None:
                continue
            if run != slice(None) and not shape[-2] == math.prod(shape[:-1]) == self._size:
                # The engine halves a wave that fails, which parts the adapters.
                raise RuntimeError(f"{name} can't mix adapters: its input is not one row per token")
            yield run, factors
