"""Reads from a model's config and modules the traits that running a few tokens can't reveal."""

import contextlib
import inspect
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.nn.modules import module as torch_module
from transformers import PreTrainedConfig, PreTrainedModel, masking_utils, modeling_utils

from .._local.network import UnsupportedModelError, plain_attributes
from .._local.patches import Calls, own_callables

_ATTENTION_LAYERS = {"full_attention", "sliding_attention", "chunked_attention"}
_NOT_IN_SDPA = ("attn_logit_softcapping", "sinks")  # attributes of attention layers
# Code whose handling of positions does not depend on its weights' values or on hidden switches.
_KNOWN_CODE = (
    *("torch.", "transformers.", "accelerate.hooks", "bitsandbytes.", "compressed_tensors."),
    *("peft.peft_model", "peft.tuners.lora.", "peft.utils."),
    *("peft.tuners.prompt_tuning.", "peft.tuners.p_tuning."),
)


def find_language_model(model: nn.Module) -> PreTrainedModel:
    """The transformers model inside any wrappers. Raises if it can't be served."""
    for kind in {base for module in model.modules() for base in type(module).__mro__}:
        if kind.__module__.startswith(("torch.distributed.fsdp", "deepspeed.")):
            raise UnsupportedModelError(
                f"a model under {kind.__name__} can't run on one rank; pass an unsharded copy"
            )
    inner: PreTrainedModel = next(
        (m for m in model.modules() if isinstance(m, PreTrainedModel)), None
    )
    if inner is None:
        raise TypeError(f"{type(model).__name__} is not a transformers model, and holds none")
    if getattr(inner.config, "is_encoder_decoder", False):
        raise UnsupportedModelError(
            f"{type(inner).__name__} is an encoder-decoder model; "
            "only causal, decoder-only language models are supported"
        )
    has_vocabulary = hasattr(inner.config.get_text_config(decoder=True), "vocab_size")
    if inner.main_input_name != "input_ids" and not has_vocabulary:
        raise UnsupportedModelError(
            f"{type(inner).__name__} takes {inner.main_input_name}, not tokens; "
            "only causal, decoder-only language models are supported"
        )
    return inner


def virtual_tokens(model: nn.Module) -> int:
    """The positions that peft's prompt or prefix tuning takes up."""
    return max((getattr(c, "num_virtual_tokens", 0) or 0 for c in _peft_configs(model)), default=0)


def why_only_whole_passes(model: nn.Module) -> str | None:
    if any(getattr(config, "alora_invocation_tokens", None) for config in _peft_configs(model)):
        return "where an aLoRA adapter applies depends on the whole context"
    return None


def why_not_packed(model: nn.Module, config: PreTrainedConfig) -> str | None:
    if getattr(model, "_is_stateful", False):
        return "it has recurrent state"
    if others := set(getattr(config, "layer_types", None) or ()) - _ATTENTION_LAYERS:
        return f"it has layers of type {min(others)!r}"
    if getattr(config, "attn_temperature_tuning", False):
        return "it scales attention by the length of its own cache"
    return None


def find_calls(model: nn.Module, configs: list[PreTrainedConfig]) -> Calls:
    """The functions that the model's forward pass calls."""
    modules = list(model.modules())
    roots = [*dict.fromkeys(map(type, modules)), nn.Module._call_impl]
    roots += [each for module in modules for each in own_callables(module)]
    keys = ("_attn_implementation", "_experts_implementation")
    return Calls(roots, [getattr(config, key, "") for config in configs for key in keys])


def why_attention_is_its_own(model: nn.Module, config: PreTrainedConfig) -> str | None:
    """Why the model's attention function must not be replaced with ours, or None if it may be."""
    name = config._attn_implementation
    attention = modeling_utils.ALL_ATTENTION_FUNCTIONS.get(name)
    if attention is not None and not _origin(attention).startswith("transformers."):
        return f"its {name!r} attention is from {_origin(attention)}, and a faster path skips it"
    mask = masking_utils.ALL_MASK_ATTENTION_FUNCTIONS.get(name)
    roots = [attention, mask, masking_utils.causal_mask_function]
    if name == "eager":  # which each family defines for itself
        files = [sys.modules.get(kind.__module__) for kind in set(map(type, model.modules()))]
        stock = (file for file in files if file and file.__name__.startswith("transformers."))
        roots += [getattr(file, "eager_attention_forward", None) for file in stock]
    patched = Calls(filter(None, roots)).patched
    return patched and f"its attention calls {patched}, and a faster path skips that"


def keep_attention_whole(model: nn.Module) -> None:
    """Move a model from sdpa to eager attention, if sdpa would drop a cap on scores, or sinks."""
    for module in model.modules():
        config: PreTrainedConfig = vars(module).get("config")
        if getattr(config, "_attn_implementation", None) == "sdpa" and any(
            getattr(module, name, None) is not None for name in _NOT_IN_SDPA
        ):
            config._attn_implementation_internal = "eager"


def has_custom_code(model: nn.Module) -> bool:
    """Whether it has a class, a hook or a replaced `forward` from outside the known libraries."""
    return has_global_hooks() or not all(
        is_known_code(code)
        for module in model.modules()
        for code in (type(module), *_added_code(module))
    )


def custom_hooks(model: nn.Module) -> list[object]:
    """Its hooks from outside the known libraries, and all global hooks."""
    tables = (t for m in model.modules() for t in (m._forward_pre_hooks, m._forward_hooks))
    hooks = (hook for table in tables for hook in table.values())
    return [
        *torch_module._global_forward_pre_hooks.values(),
        *torch_module._global_forward_hooks.values(),
        *(hook for hook in hooks if not all(map(is_known_code, (hook, inspect.unwrap(hook))))),
    ]


def custom_forwards(model: nn.Module) -> list[object]:
    """The functions from outside the known libraries that replace one module's `forward`."""
    forwards = (vars(module).get("forward") for module in model.modules())
    return [each for each in forwards if each is not None and not is_known_code(each)]


def has_patched_class(model: nn.Module) -> bool:
    kinds = {type(module) for module in model.modules()}
    return any(is_known_code(kind) and not is_known_code(kind.forward) for kind in kinds)


def has_global_hooks() -> bool:
    return bool(torch_module._global_forward_hooks or torch_module._global_forward_pre_hooks)


def is_known_code(code: object) -> bool:
    """Whether a class or a callable, with all it wraps, is from torch, transformers or the like."""

    def is_unknown(each: object) -> bool:
        return not _origin(each).startswith(_KNOWN_CODE)

    function: Any = code if isinstance(code, type) else getattr(code, "func", code)
    return not is_unknown(inspect.unwrap(function, stop=is_unknown))


def structure(model: nn.Module, configs: list[PreTrainedConfig]) -> int:
    """A hash of a model's modules and configs, but for its weights' values."""
    modules = [
        (
            name,
            type(module),
            plain_attributes(module),
            tuple(map(_origin, _added_code(module))),
            tuple((p.shape, p.dtype, p.device) for p in module.parameters(recurse=False)),
        )
        for name, module in model.named_modules()
    ]
    return hash((*modules, *map(plain_attributes, configs)))


def is_plain(model: nn.Module) -> bool:
    """Whether no layer is quantised or offloaded.

    Such layers keep tensors between calls, so they must not run in inference mode, and their
    weights can't be overwritten.
    """
    return not any(getattr(m, "is_quantized", False) for m in model.modules()) and all(
        type(parameter) is nn.Parameter and not parameter.is_meta
        for parameter in model.parameters()
    )


def is_low_precision(model: nn.Module) -> bool:
    return (
        any(p.element_size() < 4 or type(p) is not nn.Parameter for p in model.parameters())
        or any(buffer.dtype in (torch.int8, torch.uint8) for buffer in model.buffers())
        or any(".quantized." in type(module).__module__ for module in model.modules())
        or any(map(_rounds_activations, model.modules()))
    )


def spare_bytes(model: nn.Module) -> int | None:
    """Half of the memory that is free on the model's fullest accelerator, if torch can tell."""
    devices = {p.device for p in model.parameters() if p.device.type not in ("cpu", "meta")}
    with contextlib.suppress(AttributeError, RuntimeError):
        free = [torch.get_device_module(device).mem_get_info(device)[0] for device in devices]
        return int(min(free)) // 2 if free else None
    return None


def _rounds_activations(module: nn.Module) -> bool:
    """Whether a layer quantises its activations, as compressed-tensors may with float weights."""
    scheme = vars(module).get("quantization_scheme")
    return any(getattr(scheme, key, None) for key in ("input_activations", "output_activations"))


def _peft_configs(model: nn.Module) -> Iterator[object]:
    for module in model.modules():
        state = vars(module)
        yield from (state.get("peft_config") or state.get("_peft_config") or {}).values()


def _added_code(module: nn.Module) -> list[object]:
    replaced = [vars(module)["forward"]] if "forward" in vars(module) else []
    return [*replaced, *module._forward_pre_hooks.values(), *module._forward_hooks.values()]


def _origin(function: object) -> str:
    """The module that defines a callable. `functools.wraps` makes `__module__` name another."""
    if isinstance(function, type):
        return function.__module__
    function = getattr(function, "func", function)
    return str(getattr(function, "__globals__", {}).get("__name__", type(function).__module__))
