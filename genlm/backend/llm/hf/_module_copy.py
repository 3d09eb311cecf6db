"""A second module tree over a model's weights, which can be changed while its owner uses it."""

import copy
import functools
import types
from typing import Any

from torch import nn
from transformers import PreTrainedConfig


def make_twin(model: nn.Module) -> tuple[nn.Module, list[Any]]:
    """The twin, in eval mode, and its copies of the configs. Parameters and hooks are shared."""
    twins = {id(module): object.__new__(type(module)) for module in model.modules()}
    copies: dict[int, Any] = {}

    def translate(value: Any) -> Any:
        if isinstance(value, PreTrainedConfig):
            return copy.deepcopy(value, copies)
        # accelerate's device hooks replace `forward` with these two, bound to the module.
        if isinstance(value, types.MethodType) and id(value.__self__) in twins:
            return types.MethodType(value.__func__, twins[id(value.__self__)])
        if isinstance(value, functools.partial):
            return functools.partial(value.func, *map(translate, value.args), **value.keywords)
        return twins.get(id(value), value)

    for module in model.modules():
        state = {key: translate(value) for key, value in vars(module).items()}
        state.pop("_compiled_call_impl", None)
        state["training"] = False
        state["_modules"] = {key: translate(child) for key, child in module._modules.items()}
        state["_buffers"] = dict(module._buffers)  # some rotary embeddings replace theirs
        state["_non_persistent_buffers_set"] = set(module._non_persistent_buffers_set)
        vars(twins[id(module)]).update(state)
    configs = [value for value in copies.values() if isinstance(value, PreTrainedConfig)]
    return twins[id(model)], configs
