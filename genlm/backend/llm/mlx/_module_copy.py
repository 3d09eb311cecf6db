"""A second module tree over a model's weights, which can be changed while its owner uses it."""

from collections.abc import Callable
from typing import Any

from mlx import nn


def make_twin(model: Any) -> Any:
    """The twin, in eval mode. An MLX module is a dict of its weights and children."""
    twins: dict[int, Any] = {}

    def translate(value: Any) -> Any:
        if isinstance(value, nn.Module):
            if id(value) not in twins:
                twin = twins[id(value)] = dict.__new__(type(value))
                vars(twin).update(vars(value), _training=False)
                dict.update(twin, {key: translate(item) for key, item in dict.items(value)})
            return twins[id(value)]
        if type(value) in (list, tuple):
            return type(value)(map(translate, value))
        if type(value) is dict:
            return {key: translate(item) for key, item in value.items()}
        return value

    return translate(model)


def intercept(module: Any, wrapper: Callable[..., Any]) -> None:
    """Make `module(*args)` call `wrapper(original, *args)`. It keeps its attributes and type."""
    original = type(module)

    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        return wrapper(original.__call__.__get__(self), *args, **kwargs)

    module.__class__ = type(original.__name__, (original,), {"__call__": call})
