"""The options that every backend takes."""

import warnings
from dataclasses import dataclass

import torch

from .._schedule.engine import ModelInfo
from .inputs import DEFAULT_BYTES
from .validation import check_int


@dataclass(frozen=True)
class Options:
    cache_size: int | None
    device: torch.device | None  # of results; None for the CPU
    max_context_length: int | None = None
    max_input_bytes: int = DEFAULT_BYTES  # of the images and soft prompts that are held

    def limit(self, info: ModelInfo) -> ModelInfo:
        """An engine's description of its model, within `max_context_length`."""
        wanted, own = self.max_context_length or info.max_context_length, info.max_context_length
        if wanted > own:
            warnings.warn(
                f"max_context_length is cut from {wanted} to {own}, which is the most that this "
                "model takes on this backend, with this KV cache",
                stacklevel=1,
            )
        return info._replace(max_context_length=min(wanted, own))


def parse_options(
    cache_size: int | None = None,
    device: str | torch.device | None = None,
    max_context_length: int | None = None,
    max_input_bytes: int = DEFAULT_BYTES,
    **others: object,
) -> Options:
    """Check the common options. Call it before loading anything large."""
    if others:
        raise TypeError(
            f"unknown option {next(iter(others))!r}; dtype, revision and trust_remote_code are for "
            "loading by name, and a library's own arguments go inside hf_opts for backend='hf', "
            "engine_opts for 'vllm' and mlx_opts for 'mlx'"
        )
    if cache_size is not None:
        cache_size = check_int(cache_size, "cache_size", 0)
    if max_context_length is not None:
        max_context_length = check_int(max_context_length, "max_context_length", 1)
    limits = max_context_length, check_int(max_input_bytes, "max_input_bytes", 0)
    if device is None:
        return Options(cache_size, None, *limits)
    try:
        torch.empty(0, device=device)
    except (RuntimeError, AssertionError, ImportError) as error:  # varies with the torch build
        raise ValueError(f"rows cannot be placed on device {device!r}: {error}") from error
    device = torch.device(device)
    return Options(cache_size, None if device.type == "cpu" else device, *limits)
