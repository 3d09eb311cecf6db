"""Refuses a checkpoint that lacks a tensor which the model needs. vLLM would go on without it.

Names don't show that one expert, or one part of a fused layer, is missing. So the first number of
each part is marked before the load, and must be gone after it. Padding comes last, and is never
marked.
"""

import re
from collections.abc import Callable, Iterator, Set

import torch
from torch import nn
from transformers import PreTrainedConfig

from ..._checkpoints.layer_names import is_for_other_media
from .._internals import parameters as internals
from .._internals.parameters import Parts

# As the bits of a wider float this is a NaN, and as one byte it is an impossible scale.
_MARK = -91
_RUN = 8  # marks in a row, where one could be a weight: among numbers of one byte
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


@torch.no_grad()
def load_and_check(
    load: Callable[[], Set[str] | None], model: nn.Module, config: PreTrainedConfig
) -> None:
    """Call `load`, and raise `ValueError` if it leaves out something that the model needs.

    `load` returns the names that the model says it has loaded, if it says.
    """
    marked, unmarked = {}, []
    for name, parameter, parts in _required(model):
        # A mark in shared memory could land on what another worker has already loaded.
        is_shared = internals.may_be_shared(_layer_of(model, name), parameter)
        if not is_shared and (marks := _Marks.place(name, parameter, parts)):
            marked[name] = marks
        else:
            unmarked.append(name)
    reported = load()
    missing = [*_still_marked(model, marked, reported or set()), *_missing_before_quantising(model)]
    if reported is not None:
        missing += [name for name in unmarked if name not in reported]
        missing += _missing_buffers(model, reported)
    if missing:
        raise ValueError(
            f"the checkpoint does not match the model: it lacks {missing[0]}"
            + (f", and {len(missing) - 1} more" if missing[1:] else "")
            + f", by vLLM's names for {getattr(config, 'model_type', 'this model')}. Download or "
            "save it again. If it is known to be whole, set model_loader_extra_config="
            "{'enable_weights_track': False} in engine_opts"
        )


class _Marks:
    """The marks in one parameter. It keeps no hold on the memory, which loading may free."""

    def __init__(self, tensor: torch.Tensor, parts: Parts, places: list[tuple[slice, ...]]) -> None:
        self._form, self._parts, self._places = (tensor.shape, tensor.dtype), parts, places
        bits = _bits(tensor)
        self._before = [bits[place].clone() for place in places]
        for place in places:
            bits[place] = _MARK

    @staticmethod
    def place(name: str, tensor: torch.Tensor, parts: Parts) -> "_Marks | None":
        """Mark each part. None if the tensor is too small for marks that no value could equal."""
        shape = tensor.shape or (1,)
        lengths = [1] * len(shape)
        if tensor.element_size() == 1 and "scale" not in name.rpartition(".")[2]:
            axes = [a for a in range(bool(parts.experts), len(shape)) if shape[a] >= _RUN]
            if not axes:
                return None
            lengths[max(axes, key=lambda axis: (axis != parts.axis, axis))] = _RUN
        lengths[0] = parts.experts or lengths[0]
        places = [
            tuple(
                slice(start, start + length) if axis == parts.axis else slice(length)
                for axis, length in enumerate(lengths)
            )
            for start in parts.starts
        ]
        return _Marks(tensor, parts, places)

    def gaps(self, tensor: torch.Tensor | None) -> list[str]:
        """Describe each part that is still marked. If no expert wrote it, its values come back."""
        if tensor is None or tensor.is_meta or (tensor.shape, tensor.dtype) != self._form:
            return []  # loading has replaced it
        bits, gaps = _bits(tensor), []
        for part, (place, before) in enumerate(zip(self._places, self._before, strict=True)):
            is_marked = (bits[place] == _MARK).reshape(self._parts.experts or 1, -1).all(1)
            if is_marked.all():
                bits[place] = before
            for expert in is_marked.nonzero().flatten().tolist():
                gaps.append(
                    (f"part {part + 1} of " if len(self._places) > 1 else "")
                    + (f"expert {expert} of this worker's " if self._parts.experts else "")
                )
        return gaps


def _bits(tensor: torch.Tensor) -> torch.Tensor:
    return torch.atleast_1d(tensor.data).view(_INTEGERS[tensor.element_size()])


def _layer_of(model: nn.Module, parameter_name: str) -> nn.Module:
    return model.get_submodule(parameter_name.rpartition(".")[0])


def _required(model: nn.Module) -> Iterator[tuple[str, torch.Tensor, Parts]]:
    """Each parameter that has memory and needs values, once."""
    seen = set()
    for name, parameter in model.named_parameters(remove_duplicate=False):
        layer_name, _, attribute = name.rpartition(".")
        if id(parameter) in seen or is_for_other_media(name) or not parameter.numel():
            continue
        is_plain = type(parameter.data) is torch.Tensor and not parameter.is_meta
        if is_plain and internals.is_required(_layer_of(model, name), attribute):
            seen.add(id(parameter))
            yield name, parameter, internals.parts_of(model, layer_name, attribute)


def _still_marked(model: nn.Module, marked: dict[str, _Marks], reported: Set[str]) -> Iterator[str]:
    parameters = dict(model.named_parameters(remove_duplicate=False))
    for name, marks in marked.items():
        for gap in marks.gaps(parameters.get(name)):
            # A model reports a parameter that it gave a value itself as loaded.
            if name not in reported or internals.is_in_a_product(_layer_of(model, name)):
                yield gap + name


def _missing_before_quantising(model: nn.Module) -> Iterator[str]:
    """Layers that vLLM quantises itself have no memory to mark, so load into some for a trial."""
    for layer_name, layer in model.named_modules():
        for attribute, memory in internals.waiting_parameters(layer):
            name = f"{layer_name}.{attribute}"
            if is_for_other_media(name) or not internals.is_required(layer, attribute):
                continue
            parts = internals.parts_of(model, layer_name, attribute)
            if marks := _Marks.place(name, memory, parts):
                internals.load_waiting(layer, attribute, memory)
                yield from (gap + name for gap in marks.gaps(memory))


def _missing_buffers(model: nn.Module, reported: Set[str]) -> list[str]:
    """Most buffers are in no checkpoint. These were loaded in other layers, but not in theirs."""
    kinds = {
        name: re.sub(r"\.\d+\.", ".", name)
        for name, _ in model.named_buffers()
        if not is_for_other_media(name)
    }
    loaded = {kind for name, kind in kinds.items() if name in reported}
    return [name for name, kind in kinds.items() if kind in loaded and name not in reported]
