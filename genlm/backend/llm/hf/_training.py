"""Tells a backend when an optimizer steps weights that it shares."""

import functools
import weakref
from collections.abc import Callable
from typing import Any, Protocol

from torch.optim.optimizer import (
    Optimizer,
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)


class Trainee(Protocol):
    """Its methods are called on the optimizer's thread."""

    parameter_ids: set[int]

    def before_writes(self) -> None: ...

    def after_writes(self, parameter_ids: set[int]) -> None: ...


_Arguments = tuple[tuple[Any, ...], dict[str, Any]]

_trainees: weakref.WeakSet[Trainee] = weakref.WeakSet()


def watch_optimizers(trainee: Trainee) -> None:
    """Hooks cost a query nothing, and also see steps that leave tensors' versions as they were."""
    _register_hooks()
    _trainees.add(trainee)


@functools.cache
def _register_hooks() -> None:
    """They stay for good, since to remove one could disturb an optimizer on another thread."""
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_writes)


def _before_step(
    optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> _Arguments | None:
    """A closure runs between a step's writes, and may use the model, as Lightning's does."""
    if not _before_writes(optimizer):
        return None

    def between_writes(
        closure: Callable[..., object], /, *given: object, **named: object
    ) -> object:
        _after_writes(optimizer)
        loss = closure(*given, **named)
        _before_writes(optimizer)
        return loss

    if callable(kwargs.get("closure")):
        kwargs = kwargs | {"closure": functools.partial(between_writes, kwargs["closure"])}
    elif len(args) > 1 and callable(args[1]):  # the first is the optimizer
        args = (args[0], functools.partial(between_writes, args[1]), *args[2:])
    return args, kwargs


def _before_writes(optimizer: Optimizer) -> bool:
    """Returns whether the optimizer has any trainee."""
    for trainee, _ in (stepped := _stepped(optimizer)):
        trainee.before_writes()
    return bool(stepped)


def _after_writes(optimizer: Optimizer, *_arguments: object) -> None:
    for trainee, parameter_ids in _stepped(optimizer):
        trainee.after_writes(parameter_ids)


def _stepped(optimizer: Optimizer) -> list[tuple[Trainee, set[int]]]:
    """Each trainee that has some of an optimizer's trainable parameters, with their ids."""
    if not (trainees := list(_trainees)):
        return []
    parameters = (each for group in optimizer.param_groups for each in group["params"])
    ids = {id(each) for each in parameters if each.requires_grad or each.grad is not None}
    return [(trainee, shared) for trainee in trainees if (shared := ids & trainee.parameter_ids)]
