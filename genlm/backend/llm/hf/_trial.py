"""Runs a copy of a model on a few tokens, to see what the user's code keeps on its modules."""

import contextlib

import torch
from torch import nn

from .._local.network import PROBE_ERRORS, SAMPLE_TOKENS
from .._reduce.transfer import exclusive
from ._weight_watch import unwatched, version_of


class Trial:
    """What every pass changes is a record, such as the last activation, and no part of the model.

    Attributes:
        set_attributes: Those that the last pass set, for each of the copy's modules in order.
        written: The ids of the tensors that it wrote to, other than parameters.
    """

    def __init__(self, copy: nn.Module, device: torch.device) -> None:
        self._copy, self._device = copy, device
        self.set_attributes: list[set[str]] = []
        self.written: set[int] = set()

    @torch.no_grad()
    def run(self, length: int) -> None:
        """Ignores errors, which the self-check reports."""
        modules = list(self._copy.modules())
        states = [dict(vars(module)) for module in modules]
        values = (value for state in states for value in state.values())
        tensors = [*self._copy.buffers(), *filter(torch.is_tensor, values)]
        versions = list(map(version_of, tensors))
        with contextlib.suppress(*PROBE_ERRORS), exclusive(self._device), unwatched():
            tokens = torch.tensor(SAMPLE_TOKENS, device=self._device)[:, :length]
            self._copy(input_ids=tokens, use_cache=False, return_dict=True)
        self.set_attributes = [
            {key for key, value in vars(module).items() if value is not before.get(key, before)}
            for module, before in zip(modules, states, strict=True)
        ]
        self.written = {id(t) for t, v in zip(tensors, versions, strict=True) if version_of(t) != v}
