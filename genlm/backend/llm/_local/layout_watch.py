"""Tells whether a model's modules, their attributes or the code that they call have changed.

It is asked before every step, so it only runs loops that are written in C until something differs.
"""

import itertools
from collections.abc import Callable, Collection, Iterable, Mapping
from operator import call, is_
from typing import Any

import torch

from .patches import Binding

_MODES = ("training", "_training")  # a backend's copy is in eval mode whatever these say


def _find_dict_version() -> Callable[[dict[Any, Any]], object]:
    """A function whose result changes when a dict does. Without torch's, it always changes."""
    module = torch.nn.Identity()
    try:
        version: Callable[[dict[Any, Any]], object] = torch._C._dynamo.guards.dict_version
        before = version(vars(module))
        module.eval()
        if version(vars(module)) != before:
            return version
    except (AttributeError, RuntimeError):
        pass
    return lambda _: object()


_dict_version = _find_dict_version()


class LayoutWatch:
    """Remembers what some containers hold, by identity. It never reads a tensor.

    Args:
        modules: Their classes and their attributes are watched.
        containers: Further dicts, lists and sets.
        bindings: The names by which the model's code finds its functions.
    """

    def __init__(
        self, modules: list[Any], containers: list[Collection[Any]], bindings: Iterable[Binding]
    ) -> None:
        containers = [*map(vars, modules), *containers]
        self._modules, self._classes = modules, list(map(type, modules))
        self._empty = [each for each in containers if not len(each)]
        self._dicts = [each for each in containers if isinstance(each, dict) and len(each)]
        self._versions = list(map(_dict_version, self._dicts))
        self._held = {id(each): dict(each) for each in self._dicts}
        self._ignored: dict[int, Collection[str]] = {}  # keys, by the id of their dict
        self._lists = [each for each in containers if not isinstance(each, dict) and len(each)]
        self._lengths, self._items = list(map(len, self._lists)), [*itertools.chain(*self._lists)]
        pairs = list(bindings)
        self._lookups, self._names = [scope.get for scope, _ in pairs], [name for _, name in pairs]
        self._bound = list(map(call, self._lookups, self._names))

    def has_changed(self) -> bool:
        if (
            any(self._empty)
            or list(map(type, self._modules)) != self._classes
            or list(map(len, self._lists)) != self._lengths
            or not all(map(is_, itertools.chain.from_iterable(self._lists), self._items))
            or not all(map(is_, map(call, self._lookups, self._names), self._bound))
        ):
            return True
        versions = list(map(_dict_version, self._dicts))
        if versions != self._versions:
            for each, now, before in zip(self._dicts, versions, self._versions, strict=True):
                if now != before and self._differs(each):
                    return True
            self._versions = versions
        return False

    def accept(self, module: object, attributes: Mapping[str, object]) -> None:
        """Count these attributes as no change, since the model's own forward pass has set them."""
        if (key := id(vars(module))) in self._held:
            self._held[key] = {**self._held[key], **attributes}

    def ignore(self, module: object, names: Collection[str]) -> None:
        """Count no value of these attributes as a change, since every forward pass sets them."""
        self._ignored[id(vars(module))] = names

    def _differs(self, container: dict[Any, Any]) -> bool:
        now, before = dict(container), dict(self._held[id(container)])
        for name in self._ignored.get(id(container), ()):
            now.pop(name, None)
            before.pop(name, None)
        return list(now) != list(before) or not all(
            value is before[key] or key in _MODES or _is_same_number(value, before[key])
            for key, value in now.items()
        )


def _is_same_number(one: object, other: object) -> bool:
    return type(one) is type(other) and isinstance(one, int | float) and one == other
