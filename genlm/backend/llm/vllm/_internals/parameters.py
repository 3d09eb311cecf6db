"""For the workers: which of a model's parameters a checkpoint must fill, and their layout."""

import copy
import itertools
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import nn
from vllm.model_executor.layers.linear import MergedColumnParallelLinear
from vllm.model_executor.model_loader.reload import layerwise, meta
from vllm.model_executor.parameter import PerTensorScaleParameter

_EXPERTS = re.compile(r"^w(13|2)_")  # w13 is gate and up, fused, and w2 is down
_KV_SCALE = re.compile(r"([qkv]|prob)_(scale|zero_point)")  # vLLM has defaults for these
_WEIGHT = re.compile(r"weight|weight_packed|qweight|bias")
_WEIGHT_SCALE = re.compile(r"scales|weight_(scale|scale_inv|scale_2|global_scale)")
_INPUT_SCALE = re.compile(r"(input|act)_(scale|scale_2|global_scale)")
_ZERO_POINT = re.compile(r"qzeros|weight_zero_point")
_N_GRAM_TABLE = re.compile(r"Engram|PLE\w*Embedding")  # in the names of classes
_ALIGNMENTS = 8, 16, 128  # to which models pad a fused layer


class Parts(NamedTuple):
    """Where a parameter holds tensors that a checkpoint may store apart."""

    axis: int = 0
    starts: tuple[int, ...] = (0,)  # along that axis
    experts: int = 0  # how many the first axis holds, each with those parts


def is_required(layer: nn.Module, name: str) -> bool:
    """Whether a layer would compute wrongly if no checkpoint wrote this parameter of its own."""
    method, kind = getattr(layer, "quant_method", None), _EXPERTS.sub("", name)
    if _KV_SCALE.fullmatch(name):
        return False
    if kind != name and (experts := getattr(layer, "moe_config", None)) is not None:
        # A further rank's share may be all padding, and the first reads the same tensors.
        if experts.tp_rank > 0 or (kind == "bias" and not experts.has_bias):
            return False
    elif kind == name and (method is None or type(method).__name__.startswith("Unquantized")):
        return True
    if _WEIGHT.fullmatch(kind):
        return True
    if getattr(method, "uses_meta_device", False):  # it is quantised as it loads
        return bool(getattr(layer, name).is_meta and _WEIGHT_SCALE.fullmatch(kind))
    if _INPUT_SCALE.fullmatch(kind):
        spec = getattr(method, "spec", None)
        weights_only = getattr(spec, "activation", True) is None
        return not (weights_only or _has_setting(layer, True, "use_a16"))
    if kind == "input_zero_point":
        return _has_setting(layer, False, "input_symmetric")
    if _ZERO_POINT.fullmatch(kind):
        is_asymmetric = _has_setting(layer, False, "symmetric", "is_symmetric", "is_sym", "sym")
        return is_asymmetric or _has_setting(layer, True, "zero_point", "has_zp")
    return bool(_WEIGHT_SCALE.fullmatch(kind))  # the rest are derived, or only describe a shape


def may_be_shared(layer: nn.Module, parameter: torch.Tensor) -> bool:
    """Whether other workers may map the same memory, as they do a large table of n-grams."""
    has_sign = hasattr(parameter, "shared_host_file") or hasattr(parameter, "engram_vocab_start")
    return has_sign or bool(_N_GRAM_TABLE.search(type(layer).__name__))


def is_in_a_product(layer: nn.Module) -> bool:
    """Whether it is one of vLLM's linear, embedding or expert layers."""
    return getattr(layer, "quant_method", None) is not None


def parts_of(model: nn.Module, layer_name: str, name: str) -> Parts:
    layer = model.get_submodule(layer_name)
    parameter = getattr(layer, name)
    if _EXPERTS.match(name) and hasattr(layer, "moe_config"):
        return _expert_parts(layer, name)
    if name in ("ws", "w2s") and parameter.ndim == 3:  # MiniCPM holds its experts itself
        return Parts(1, (0, parameter.shape[1] // 2), len(parameter))
    sizes = list(getattr(layer, "output_partition_sizes", ()))
    if len(sizes) < 2:
        return Parts()
    sources = getattr(model, "packed_modules_mapping", {}).get(layer_name.rpartition(".")[2], ())
    count = len(sizes) - (len(sources) != len(sizes) and _ends_in_padding(layer, sizes))
    count = min(count, len(getattr(layer, "shard_ids", sizes)))  # from 0.36, it names its parts
    if isinstance(parameter, PerTensorScaleParameter):
        return Parts(0, tuple(range(min(count, parameter.numel()))))
    if (axis := getattr(parameter, "output_dim", None)) is None:
        return Parts()
    total = sum(sizes)
    length = min(parameter.shape[axis], total)  # less if it is packed, or has a scale per block
    starts = itertools.accumulate(sizes[: count - 1], initial=0)
    return Parts(axis, tuple(sorted({min(s * length // total, length - 1) for s in starts})))


def waiting_parameters(layer: nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    """New memory for each parameter of a layer that still waits for tensors, to quantise them.

    vLLM quantises a layer once every number has come, so only one that is padded or incomplete
    waits. `load_waiting` writes what has come.
    """
    info = layerwise.get_layerwise_info(layer)
    for name, parameter in layer.named_parameters(recurse=False) if info.can_load() else ():
        if parameter.is_meta:
            with torch.device(info.restore_device):
                memory = meta.materialize_meta_tensor(parameter)
            yield name, memory


def load_waiting(layer: nn.Module, name: str, memory: torch.Tensor) -> None:
    load = layerwise._get_original_loader(memory)
    for target, call in layerwise.get_layerwise_info(layer).loaded_weights:
        if target == name:
            own = copy.copy(call)
            own.arguments = call.arguments | {"param": memory}
            load(*own.args, **own.kwargs)


def _has_setting(layer: nn.Module, value: bool, *names: str) -> bool:
    """Each of vLLM's methods of quantisation has its own name and place for a setting."""
    method = getattr(layer, "quant_method", None)
    owners = getattr(layer, "scheme", None), method, getattr(method, "quant_config", None)
    return any(getattr(owner, name, None) is value for owner in owners for name in names)


def _ends_in_padding(layer: nn.Module, sizes: list[int]) -> bool:
    *others, last = sizes
    aligns = any(last == -sum(others) % alignment for alignment in _ALIGNMENTS)
    return aligns and len(others) > 1 and isinstance(layer, MergedColumnParallelLinear)


def _expert_parts(layer: Any, name: str) -> Parts:
    config, parameter = layer.moe_config, getattr(layer, name)
    experts = len(parameter)
    if any(key.startswith("online_") for key in layer._parameters):  # 0.36 fills those later
        experts -= layer.expert_map_manager.num_fused_shared_experts
    axis = 2 if parameter.ndim == 3 and getattr(parameter, "is_transposed", False) else 1
    if not (name.startswith("w13") and config.is_act_and_mul and parameter.ndim > 1):
        return Parts(axis, (0,), experts)
    half = parameter.shape[axis] // 2
    if config.activation.value == "swigluoai":  # gate and up alternate, and any padding follows
        width = config.intermediate_size_per_partition
        if half == 1 or width != config.intermediate_size_per_partition_unpadded:
            half = 0
    return Parts(axis, (0, half) if half else (0,), experts)
