"""Watches or changes what a model computes."""

import functools
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode


class Counting(TorchDispatchMode):
    """Counts torch's operations, and the elements in the largest result."""

    count = largest = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.count += 1
        result = function(*args, **kwargs or {})
        if isinstance(result, torch.Tensor):
            self.largest = max(self.largest, result.numel())
        return result


def wrapped(owner, name, change):
    """Patch a function, so that its result goes through `change`."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def patched(*args, **kwargs):
        return change(original(*args, **kwargs))

    return mock.patch.object(owner, name, patched)
