"""Tells whether a torch model's modules have changed, at a cost that has a bound."""

import functools
import itertools
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torch.nn.modules import module as torch_module
from torch.utils.hooks import RemovableHandle
from transformers import PreTrainedConfig

from .._local.layout_watch import LayoutWatch
from ._traits import find_calls

_OUTER = 1024  # modules that every check reads
_TURN = 128  # of the other modules, that it reads too
_TORCHS_OWN = frozenset(vars(nn.Identity()))
_HOOKS = ("_forward_pre_hooks", "_forward_hooks")
_READ_BY_A_PASS = ("_parameters", "_buffers", "_modules", *_HOOKS)

_registrations = 0  # of parameters, buffers and submodules, in the whole process


class ModuleWatch:
    """Reads the outer modules in every check, and the rest, such as routed experts, in turns.

    It reads them all once torch has registered a hook, a parameter, a buffer or a module.

    Args:
        model: The model.
        ignored: The ids of attributes' containers that another watch looks into.
    """

    def __init__(self, model: nn.Module, ignored: Collection[int] = ()) -> None:
        named = sorted(model.named_modules(), key=lambda pair: pair[0].count("."))
        modules = [module for _, module in named]
        values = (value for module in modules for value in vars(module).values())
        configs = list({id(v): v for v in values if isinstance(v, PreTrainedConfig)}.values())
        outer, inner = [*modules[:_OUTER], *configs], modules[_OUTER:]
        if inner:
            _count_registrations()
        self._news = _news()
        containers = [
            torch_module._global_forward_pre_hooks,
            torch_module._global_forward_hooks,
            *_containers(outer, ignored),
            *filter(None, (vars(module)[kind] for module in inner for kind in _HOOKS)),
        ]
        self._outer = LayoutWatch(outer, containers, find_calls(model, configs).bindings.values())
        count = -(-len(inner) // _TURN)
        parts = (inner[start::count] for start in range(count))
        self._inner = [LayoutWatch(part, list(_containers(part, ignored)), []) for part in parts]
        self._turns = itertools.cycle(self._inner)
        self._has_changed = False  # once found, since the next turn would not find it

    def has_changed(self) -> bool:
        if self._inner and not self._has_changed:
            news = _news()
            due = self._inner if news != self._news else [next(self._turns)]
            if any(part.has_changed() for part in due):
                self._has_changed = True
            self._news = news
        return self._has_changed or self._outer.has_changed()

    def accept(self, module: nn.Module, attributes: Mapping[str, object]) -> None:
        """As `LayoutWatch.accept`."""
        for part in self._outer, *self._inner:
            part.accept(module, attributes)

    def ignore(self, module: nn.Module, names: Collection[str]) -> None:
        """As `LayoutWatch.ignore`."""
        for part in self._outer, *self._inner:
            part.ignore(module, names)


def _news() -> tuple[int, int]:
    return _registrations, RemovableHandle.next_id


@functools.cache
def _count_registrations() -> None:
    def count(*_: object) -> None:
        global _registrations
        if not torch.compiler.is_compiling():
            _registrations += 1

    torch_module.register_module_parameter_registration_hook(count)
    torch_module.register_module_buffer_registration_hook(count)
    torch_module.register_module_module_registration_hook(count)


def _containers(owners: list[Any], ignored: Collection[int]) -> Iterator[Collection[Any]]:
    """Yield the dicts, lists and sets in which modules or configs keep what a pass may read."""
    for owner in owners:
        state, is_peft = vars(owner), type(owner).__module__.startswith("peft.")
        yield from (state[key] for key in _READ_BY_A_PASS if key in state)
        # Others that are empty or hold tensors are likely where a hook keeps what it has seen.
        for key in state.keys() - _TORCHS_OWN:
            if isinstance(value := state[key], dict | list | set) and id(value) not in ignored:
                items = value.values() if isinstance(value, dict) else value
                if is_peft or (value and not any(map(torch.is_tensor, items))):
                    yield value
