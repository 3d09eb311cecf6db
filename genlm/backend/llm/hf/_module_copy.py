"""Copies a model's module tree over the same weights, so that each can change apart."""

import contextlib
import copy
import functools
import types
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, cast

import torch
from torch import nn
from torch.nn.modules import module as torch_module
from torch.nn.parallel import DataParallel, DistributedDataParallel
from transformers import PreTrainedConfig

from .._local.network import PROBE_ERRORS, SAMPLE_TOKENS
from .._reduce.transfer import exclusive
from ._traits import find_language_model, has_global_hooks, has_patched_class, is_known_code

# peft's record of what it has merged into the weights, which stay shared.
_SHARED_ATTRIBUTES = ("merged_adapters",)

OnSet = Callable[[nn.Module, Mapping[str, object]], None]


class ModuleCopy(NamedTuple):
    """A model's modules as they were at one moment, in eval mode and not compiled.

    Its weights are still the original's.
    """

    model: nn.Module
    configs: list[PreTrainedConfig]  # its own copies
    originals_logits: torch.Tensor | None  # if a patch might tell the original from the copy


def copy_modules(
    model: nn.Module, originals_logits: torch.Tensor | None, on_set: OnSet, without_lora: bool
) -> ModuleCopy:
    """`on_set` is told when one of the copy's hooks has set attributes of an original module."""
    copier = _Copier(model, on_set)
    for module in model.modules():
        copier.fill(module)
        if without_lora and "_disable_adapters" in vars(module):
            vars(copier.copies[id(module)])["_disable_adapters"] = True
    configs = [each for each in copier.configs.values() if isinstance(each, PreTrainedConfig)]
    return ModuleCopy(copier.copies[id(model)], configs, originals_logits)


def logits_if_patched(model: nn.Module) -> torch.Tensor | None:
    """The logits of a few tokens, if a patch might tell the model from a copy of it."""
    compare = has_patched_class(model) and not any(module.training for module in model.modules())
    return sample_logits(model) if compare else None


@torch.no_grad()
def sample_logits(model: nn.Module) -> torch.Tensor | None:
    """The logits of a few tokens, or None if the model has none to give."""
    inner = find_language_model(model)
    with contextlib.suppress(*PROBE_ERRORS), exclusive(inner.device):
        tokens = torch.tensor(SAMPLE_TOKENS, device=inner.device)
        logits: torch.Tensor = inner(input_ids=tokens, use_cache=False).logits.float().cpu()
        return logits
    return None


def settle(model: nn.Module) -> None:
    """Do to the weights what the model's first forward pass would, so that no copy does it again.

    compressed-tensors unpacks them, and RWKV scales them down for inference.
    """
    for module in list(model.modules()):
        if (handle := vars(module).get("ct_decompress_hook")) is not None:
            module._forward_pre_hooks[handle.id](module, ())
        if vars(module).get("layers_are_rescaled") is False and not module.training:
            cast(Any, module)._rescale_layers()


def _call_with_global_hooks(
    on_set: OnSet, original: nn.Module, copied: nn.Module, /, *args: object, **kwargs: object
) -> object:
    """Call the copy as torch does, but give global hooks the module that they know."""

    def with_own(
        hooks: Mapping[int, Callable[..., object]], own: Mapping[int, object]
    ) -> list[tuple[int, Any]]:
        call = functools.partial(call_hook, on_set, original)
        return [
            *((key, functools.partial(call, hook)) for key, hook in hooks.items()),
            *own.items(),
        ]

    for key, hook in with_own(torch_module._global_forward_pre_hooks, copied._forward_pre_hooks):
        if key in copied._forward_pre_hooks_with_kwargs:
            args, kwargs = hook(copied, args, kwargs) or (args, kwargs)
        elif (changed := hook(copied, args)) is not None:
            args = changed if isinstance(changed, tuple) else (changed,)
    output = copied.forward(*args, **kwargs)
    take_kwargs = {
        *torch_module._global_forward_hooks_with_kwargs,
        *copied._forward_hooks_with_kwargs,
    }
    for key, hook in with_own(torch_module._global_forward_hooks, copied._forward_hooks):
        inputs = (args, kwargs) if key in take_kwargs else (args,)
        if (changed := hook(copied, *inputs, output)) is not None:
            output = changed
    return output


def call_hook(
    on_set: OnSet,
    original: nn.Module,
    hook: Callable[..., object],
    copied: nn.Module,
    *args: object,
) -> object:
    """Call a user's hook on the original module, and pass on to the copy any attribute it sets."""
    before = dict(vars(original))
    result = hook(original, *args)
    if changed := {k: v for k, v in vars(original).items() if v is not before.get(k, before)}:
        vars(copied).update(changed)
        on_set(original, changed)
    return result


class _Copier:
    def __init__(self, model: nn.Module, on_set: OnSet) -> None:
        self._on_set = on_set
        # By the id of the original: modules, and the functions seen so far.
        self.copies: dict[int, Any] = {id(m): object.__new__(type(m)) for m in model.modules()}
        self.configs: dict[int, object] = {}

    def fill(self, module: nn.Module) -> None:
        state: dict[str, Any] = {
            key: value if key in _SHARED_ATTRIBUTES else self._attribute(value)
            for key, value in vars(module).items()
        }
        state.pop("_compiled_call_impl", None)
        if has_global_hooks():  # torch calls this attribute in place of its own code for hooks
            state["_compiled_call_impl"] = functools.partial(
                _call_with_global_hooks, self._on_set, module, self.copies[id(module)]
            )
        state["training"] = False
        if state.get("layers_are_rescaled") is False:  # an RWKV that is being trained
            state["config"].rescale_every = 0
        for kind in ("_forward_pre_hooks", "_forward_hooks"):
            for key, hook in vars(module)[kind].items():
                if not is_known_code(hook):
                    state[kind][key] = functools.partial(call_hook, self._on_set, module, hook)
        if type(module).forward in (DataParallel.forward, DistributedDataParallel.forward):
            # Replicas would not have our changes, and other ranks do not take part in our steps.
            state["device_ids"] = []
            state.setdefault("forward", state["_modules"]["module"].__call__)
        vars(self.copies[id(module)]).update(state)

    def _attribute(self, value: Any) -> object:
        """Copy one attribute, and its containers, which hold children, hooks and peft's flags."""
        kind = type(value)
        if kind in (dict, OrderedDict):
            return kind({k: self._attribute(v) for k, v in value.items()}) if value else kind()
        if kind in (list, tuple, set):
            return kind(map(self._attribute, value))
        if isinstance(value, PreTrainedConfig):
            return copy.deepcopy(value, self.configs)
        return self._rebind(value)

    def _rebind(self, value: object) -> Any:
        """Replace a module by its copy, and make a function that refers to one use the copy."""
        if id(value) in self.copies:
            return self.copies[id(value)]
        if isinstance(value, types.MethodType):
            return types.MethodType(self._rebind(value.__func__), self._rebind(value.__self__))
        if type(value) is functools.partial:
            keywords = {key: self._rebind(each) for key, each in value.keywords.items()}
            args = map(self._rebind, value.args)
            return functools.partial(self._rebind(value.func), *args, **keywords)
        if isinstance(value, types.FunctionType):
            self.copies[id(value)] = value  # it may refer to itself
            self.copies[id(value)] = self._rebind_function(value)
            return self.copies[id(value)]
        return value

    def _rebind_function(self, function: types.FunctionType) -> object:
        if hasattr(function, "_torchdynamo_orig_callable"):
            from torch._dynamo.eval_frame import innermost_fn

            if (uncompiled := innermost_fn(function)) is not function:
                return self._rebind(uncompiled)
        rebound = types.FunctionType(
            function.__code__,
            function.__globals__,
            function.__name__,
            tuple(map(self._rebind, function.__defaults__ or ())),
            tuple(map(self._rebind_cell, function.__closure__ or ())),
        )
        keywords = function.__kwdefaults__ or {}
        rebound.__kwdefaults__ = {key: self._rebind(each) for key, each in keywords.items()}
        vars(rebound).update(vars(function))
        return rebound

    def _rebind_cell(self, cell: types.CellType) -> types.CellType:
        try:
            contents = cell.cell_contents
        except ValueError:  # a variable that has no value yet
            return cell
        rebound = self._rebind(contents)
        return cell if rebound is contents else types.CellType(rebound)
