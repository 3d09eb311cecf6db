"""Copies a model's module tree over the same weights, so that each can change apart."""

import copy
import functools
import types
from collections import OrderedDict
from typing import Any, NamedTuple

from torch import nn
from torch.nn.parallel import DataParallel, DistributedDataParallel
from transformers import PreTrainedConfig

from ._traits import is_known_code

# peft's record of what it has merged into the weights, which stay shared.
_SHARED_ATTRIBUTES = ("merged_adapters",)


class ModuleCopy(NamedTuple):
    """A model as it was at one moment, in eval mode and not compiled, but for its weights."""

    model: nn.Module
    configs: list[Any]  # its own copies


def copy_modules(model: nn.Module) -> ModuleCopy:
    if not isinstance(model, nn.Module):
        raise TypeError(f"hf_model must be a torch module, not {type(model).__name__}")
    copier = _Copier(model)
    for module in model.modules():
        copier.fill(module)
    configs = [each for each in copier.configs.values() if isinstance(each, PreTrainedConfig)]
    return ModuleCopy(copier.copies[id(model)], configs)


def _call_hook(hook: Any, original: nn.Module, copied: nn.Module, *args: Any) -> Any:
    """Give a user's hook the module that it knows, and the copy whatever it sets on that."""
    before = dict(vars(original))
    result = hook(original, *args)
    vars(copied).update({k: v for k, v in vars(original).items() if v is not before.get(k, before)})
    return result


class _Copier:
    def __init__(self, model: nn.Module) -> None:
        # By the id of the original: modules, and the functions seen so far.
        self.copies: dict[int, Any] = {id(m): object.__new__(type(m)) for m in model.modules()}
        self.configs: dict[int, Any] = {}

    def fill(self, module: nn.Module) -> None:
        state = {
            key: value if key in _SHARED_ATTRIBUTES else self._attribute(value)
            for key, value in vars(module).items()
        }
        state.pop("_compiled_call_impl", None)
        state["training"] = False
        for kind in ("_forward_pre_hooks", "_forward_hooks"):
            for key, hook in vars(module)[kind].items():
                if not is_known_code(hook):
                    state[kind][key] = functools.partial(_call_hook, hook, module)
        if type(module).forward in (DataParallel.forward, DistributedDataParallel.forward):
            # Replicas would not have our changes, and other ranks do not take part in our passes.
            state["device_ids"] = []
            state.setdefault("forward", state["_modules"]["module"].__call__)
        vars(self.copies[id(module)]).update(state)

    def _attribute(self, value: Any) -> Any:
        """Containers are copied too: they hold children, hooks and peft's switches."""
        kind = type(value)
        if kind in (dict, OrderedDict):
            return kind({k: self._attribute(v) for k, v in value.items()}) if value else kind()
        if kind in (list, tuple, set):
            return kind(map(self._attribute, value))
        if isinstance(value, PreTrainedConfig):
            return copy.deepcopy(value, self.configs)
        return self._rebind(value)

    def _rebind(self, value: Any) -> Any:
        """The value, made to refer to the copies if it is a module or a function that calls one."""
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

    def _rebind_function(self, function: types.FunctionType) -> Any:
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
