"""Tells whether the part of a model that encodes images has changed.

A change costs the user the ids of their images, so mere signs of one are not enough: the weights
are compared by checksums.
"""

import re
from collections.abc import Collection

import torch
from torch import nn

from .._checkpoints.adapter_sources import disabled_lora_weights
from .._local.code_watch import CodeWatch
from .._local.network import plain_attributes
from . import _traits
from ._weight_watch import unwatched, version_of

# transformers sets the last in the first pass that asks for hidden states.
_NO_CHANGE = {*vars(nn.Identity()), "_is_hf_initialized", "_output_capturing_hooks_installed"}
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class TowerWatch:
    """The vision tower and projector as they were when this was made.

    Args:
        model: The user's model.
        copied: A copy of its modules, with the adapters that the backend applies.
    """

    def __init__(self, model: nn.Module, copied: nn.Module) -> None:
        self._parts = nn.ModuleList(_tower_of(model)[0])
        hooks, patches = self.accept_records()
        parts, own = _tower_of(copied)
        tower, unused = nn.ModuleList(parts), disabled_lora_weights(copied)
        read = filter(torch.is_tensor, self._code.values)
        tensors = [*tower.parameters(), *tower.buffers(), *own, *read]
        self._tensors = [tensor for tensor in tensors if id(tensor) not in unused]
        self._sums = list(map(_checksum, self._tensors))
        self._layout = [(type(m), plain_attributes(m, _NO_CHANGE)) for m in tower.modules()]
        inner = _traits.find_language_model(model)
        self._dtype = inner.dtype  # which a tower that is read from the checkpoint follows
        settings = vars(inner.config).items()
        self._settings = repr([each for each in settings if re.search("vision|image", each[0])])
        self._acting = [*hooks, *patches] if self._code.values else []

    def accept_records(self) -> tuple[list[object], list[object]]:
        """Count what the user's hooks and patches have noted so far as no change. Returns them."""
        parts = self._parts
        hooks = _traits.custom_hooks(parts)
        patches = [*_traits.custom_forwards(parts), *_traits.find_calls(parts, []).foreign]
        self._code = CodeWatch(hooks, patches, list(parts.modules()), bool, version_of)
        return hooks, patches

    def is_changed_by(self, written: Collection[int]) -> bool:
        """Whether the writes to the tensors with these ids have changed it."""
        pairs = zip(self._tensors, self._sums, strict=True)
        return any(id(tensor) in written and _checksum(tensor) != old for tensor, old in pairs)

    def differs_from(self, newer: "TowerWatch") -> bool:
        return (
            self._code.has_changed()
            or (self._sums, self._layout) != (newer._sums, newer._layout)
            or (self._settings, self._dtype) != (newer._settings, newer._dtype)
            or list(map(id, self._acting)) != list(map(id, newer._acting))
        )


def _tower_of(model: nn.Module) -> tuple[list[nn.Module], list[torch.Tensor]]:
    """The modules beside the language model, and the parameters of those that hold both."""
    inner = _traits.find_language_model(model)
    trunk = inner.get_decoder()
    for_text = trunk, inner.get_input_embeddings(), inner.get_output_embeddings()
    parts: list[nn.Module] = []
    own: list[torch.Tensor] = []
    pending: list[nn.Module] = [inner]
    while pending:
        if (module := pending.pop()) in for_text:
            continue
        if any(each in for_text for each in module.modules()):
            own += module.parameters(recurse=False)
            pending += module.children()
        else:
            parts.append(module)
    return parts, own


def _checksum(tensor: torch.Tensor) -> object:
    """The sums of its rows' and columns' bits, taken on its own device."""
    if type(tensor) not in (torch.Tensor, nn.Parameter) or tensor.is_meta or not tensor.numel():
        return id(tensor), version_of(tensor)  # quantised or offloaded
    with unwatched():
        rows = tensor.detach().reshape(len(tensor) if tensor.ndim else 1, -1).contiguous()
        bits = rows.view(_INTEGERS[min(rows.element_size(), 8)])
        sums = torch.cat([bits.sum(0), bits.sum(1)])
    return tensor.dtype, hash(sums.cpu().numpy().tobytes())
