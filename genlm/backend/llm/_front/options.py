"""The options that every backend takes."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TypeVar

import torch

from .validation import check_int

T = TypeVar("T")

_RETIRED = {
    "batch_size": "queries that wait together are batched automatically",
    "timeout": "a batch never waits for more queries",
    "cache_opts": "cached rows are always kept on the CPU",
}


@dataclass(frozen=True)
class Options:
    cache_size: int | None
    device: torch.device | None  # of results; None for the CPU


def warn_ignored(name: str, reason: str) -> None:
    warnings.warn(f"the option {name!r} is ignored: {reason}", stacklevel=4)


def without_retired(options: Mapping[str, T]) -> dict[str, T]:
    """The options, for a check before loading. The constructor then warns of the retired ones."""
    return {name: value for name, value in options.items() if name not in _RETIRED}


def parse_options(
    cache_size: int | None = None, device: str | torch.device | None = None, **others: object
) -> Options:
    """Check the common options. Call it before loading anything large."""
    for name in others:
        if name not in _RETIRED:
            raise TypeError(
                f"unknown option {name!r}; arguments for loading the model, such as dtype and "
                "revision, go inside hf_opts for backend='hf', engine_opts for 'vllm' and "
                "mlx_opts for 'mlx'"
            )
        warn_ignored(name, _RETIRED[name])
    if cache_size is not None:
        cache_size = check_int(cache_size, "cache_size", 0)
    if device is None:
        return Options(cache_size, None)
    try:
        torch.empty(0, device=device)
    except (RuntimeError, AssertionError, ImportError) as error:  # varies with the torch build
        raise ValueError(f"rows cannot be placed on device {device!r}: {error}") from error
    device = torch.device(device)
    return Options(cache_size, None if device.type == "cpu" else device)
