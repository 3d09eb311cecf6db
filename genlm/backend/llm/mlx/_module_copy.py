"""Copies a model's module tree over the same weights, so that each can change apart."""

import copy
from collections.abc import Callable
from typing import Any

import mlx.core as mx
from mlx import nn

from ..errors import BackendError


def copy_modules(model: nn.Module) -> nn.Module:
    """The model as it is now, in eval mode. An MLX module is a dict of its weights and children."""
    evaluate(model)
    copies: dict[int, nn.Module] = {}

    def translate(value: Any) -> object:
        if isinstance(value, nn.Module):
            if not issubclass(type(value), nn.Module):
                raise TypeError("the model holds a compiled module, which can't be copied")
            if id(value) not in copies:
                module = copies[id(value)] = dict.__new__(type(value))
                vars(module).update(translate(vars(value)), _training=False)
                dict.update(module, {key: translate(item) for key, item in dict.items(value)})
            return copies[id(value)]
        if isinstance(value, mx.array):
            return copy.copy(value)  # shares the memory, and misses later writes to the original
        if type(value) in (list, tuple):
            return type(value)(map(translate, value))
        if type(value) is dict:
            return {key: translate(item) for key, item in value.items()}
        return value

    return translate(model)


def evaluate(model: nn.Module) -> None:
    """Compute a model's lazy arrays, which only the thread that made them can do."""
    try:
        mx.eval(model.state, [vars(module) for module in model.modules()])
    except RuntimeError as error:
        raise BackendError(
            f"the model's arrays can't be computed ({error}); if another thread has changed them, "
            "it must call mx.eval(model.parameters())"
        ) from error


def intercept(module: nn.Module, wrapper: Callable[..., object]) -> None:
    """Make `module(*args)` call `wrapper(original, *args)`. It keeps its attributes and type."""
    original = type(module)

    def call(self: nn.Module, *args: object, **kwargs: object) -> object:
        return wrapper(original.__call__.__get__(self), *args, **kwargs)

    module.__class__ = type(original.__name__, (original,), {"__call__": call})
