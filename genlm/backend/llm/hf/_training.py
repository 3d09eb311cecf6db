"""Tells a backend when an optimizer steps weights that it shares."""

import functools
import weakref
from typing import Protocol

from torch.optim.optimizer import (
    Optimizer,
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)


class Trainee(Protocol):
    """Its methods are called on the optimizer's thread."""

    _parameter_ids: set[int]

    def _before_training_step(self) -> None: ...

    def _after_training_step(self, parameter_ids: set[int]) -> None: ...


_trainees: weakref.WeakSet[Trainee] = weakref.WeakSet()


def watch_optimizers(trainee: Trainee) -> None:
    """Hooks cost a query nothing, and also see steps that leave tensors' versions as they were."""
    _register_hooks()
    _trainees.add(trainee)


@functools.cache
def _register_hooks() -> None:
    """They stay for good, since to remove one could disturb an optimizer on another thread."""
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)


def _before_step(optimizer: Optimizer, *_arguments: object) -> None:
    for trainee, _ in _stepped(optimizer):
        trainee._before_training_step()


def _after_step(optimizer: Optimizer, *_arguments: object) -> None:
    for trainee, parameter_ids in _stepped(optimizer):
        trainee._after_training_step(parameter_ids)


def _stepped(optimizer: Optimizer) -> list[tuple[Trainee, set[int]]]:
    """Each trainee that has some of an optimizer's trainable parameters, with their ids."""
    if not (trainees := list(_trainees)):
        return []
    parameters = (each for group in optimizer.param_groups for each in group["params"])
    ids = {id(each) for each in parameters if each.requires_grad or each.grad is not None}
    return [(trainee, shared) for trainee in trainees if (shared := ids & trainee._parameter_ids)]
