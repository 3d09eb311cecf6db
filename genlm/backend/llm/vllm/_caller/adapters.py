"""Prepares a LoRA adapter for the workers, and judges what they say of it."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch

from ..._checkpoints.adapter_config import AdapterError, Verdict, check_peft_config
from ..._checkpoints.adapter_files import pair_matrices, sort_weights
from ..._schedule.engine import SavedAdapter
from .versions import installed_release

if TYPE_CHECKING:
    from vllm.config import VllmConfig

_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)  # the values that max_lora_rank can take


def check_lora_slots(config: VllmConfig) -> None:
    """Refuse an engine whose ranks could not keep their adapters in the same slots."""
    if _shares_slots(config) and installed_release() < (0, 35):
        raise ValueError(
            "with experts and data parallelism, an idle rank of this vLLM drops its adapters, and "
            "would then give other ranks' tokens the wrong ones; upgrade to vLLM 0.35 or later, "
            "or use tensor_parallel_size in place of data_parallel_size"
        )


def check_room(config: VllmConfig, loaded: int) -> None:
    """Refuse a further adapter if it would evict another, which each rank does on its own."""
    if _shares_slots(config) and loaded >= (slots := config.lora_config.max_loras):
        raise ValueError(
            f"with experts and data parallelism, vLLM holds at most max_loras={slots} adapters, "
            "counting one that is being replaced and those that calls still use; call remove_lora "
            "first, or raise max_loras in engine_opts"
        )


def _shares_slots(config: VllmConfig) -> bool:
    """Whether tokens go to other ranks' experts, with only the number of their adapter's slot."""
    is_parallel = config.parallel_config.data_parallel_size > 1
    return is_parallel and config.lora_config is not None and bool(config.model_config.is_moe)


def prepare_adapter(
    saved: SavedAdapter, vllm_config: VllmConfig
) -> tuple[str, dict[str, torch.Tensor]]:
    """Check an adapter, and return its config as JSON text and its tensors."""
    if vllm_config.lora_config is None:
        raise ValueError(
            "this engine was started without LoRA; "
            "load the model with engine_opts={'enable_lora': True}"
        )
    config = saved.config
    check_peft_config(config, applied=("target_parameters",))
    weights = sort_weights(saved.tensors)
    # vLLM would take half a pair, or a rank that the config does not state. Experts are stacked.
    pair_matrices(config, {k: v for k, v in weights.matrices.items() if ".experts" not in k})
    config = {"r": 8, "lora_alpha": 8, "target_modules": []} | config  # peft's defaults
    _check_rank(config, vllm_config.lora_config.max_lora_rank)
    # The workers check that the whole parameters are the model's, so these settings do nothing.
    config |= {"bias": "none", "modules_to_save": None, "init_lora_weights": True}
    return json.dumps(config), weights.matrices | weights.parameters


def _check_rank(config: dict[str, Any], max_rank: int) -> None:
    rank = max([config["r"], *(config.get("rank_pattern") or {}).values()])
    if rank > _RANKS[-1]:
        raise AdapterError(f"its rank is {rank}, and vLLM takes at most {_RANKS[-1]}")
    if rank > max_rank:
        raise ValueError(
            f"this adapter has rank {rank}, above the engine's max_lora_rank of {max_rank}; load "
            f"the model with engine_opts={{'max_lora_rank': {min(r for r in _RANKS if r >= rank)}}}"
        )


def check_verdicts(verdicts: Sequence[Verdict]) -> None:
    """Raise `ValueError` if the workers cannot apply the adapter exactly, or else `OSError`.

    The latter is for a worker that could not store it.
    """
    for error, _, errno in verdicts:
        if error:
            raise AdapterError(error) if errno is None else OSError(errno, error)
    # A pipeline stage has only some layers, so a layer is lost only if no worker has it.
    if lost := set.intersection(*(set(names) for _, names, _ in verdicts)):
        raise AdapterError(f"the engine has no adaptable layer {min(lost)!r}")
