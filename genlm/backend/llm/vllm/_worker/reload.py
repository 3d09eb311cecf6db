"""Loads some or all of a model's weights anew in a vLLM worker, and checks the outcome.

vLLM's reload rebuilds each layer from the given tensors alone, so it ruins a layer that gets only
some of them, and it loses a tensor that a model copies into place itself. So most layers are
written in place instead, by the code that first loaded them. Only those that vLLM repacks for its
kernels are rebuilt, and they start from their present values.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

import torch
from torch import nn

from .._internals import reload as internals

if TYPE_CHECKING:
    from vllm.v1.worker.gpu_worker import Worker

_SAMPLE_SIZE = 256
_IDENTITY_ROWS = 1024  # at once


class WrongReloadError(RuntimeError):
    """A layer does not hold what a fresh load would have given it."""


class Reloader:
    """Reloads a worker's weights. It must see the model's first load, to learn what is repacked."""

    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        # The parameters that loading left as the checkpoint had them, by layer.
        self._plain: dict[nn.Module, set[str]] = {}
        self._left_alone: set[nn.Module] = set()  # the layers that have only those
        self._rebuilt: dict[nn.Module, set[str]] = {}  # the parameters given, in this reload
        self._present: dict[str, torch.Tensor] = {}  # the old tensors of the layer being rebuilt
        self._has_written = False
        self._as_read: dict[nn.Module, dict[str, torch.Tensor]] = {}  # samples, in the first load

    def note_read(self, model: nn.Module) -> None:
        """Sample the weights in the first load, before vLLM repacks any."""
        if not self._worker.vllm_config.model_config.quantization:  # which is never reloaded
            self._as_read = {layer: _samples(layer) for layer in model.modules()}

    def note_repacked(self) -> None:
        """Find the parameters that have stayed as `note_read` saw them."""
        for layer, samples in self._as_read.items():
            self._plain[layer] = plain = _unchanged(layer, samples)
            if plain == samples.keys() == dict(layer.named_parameters(recurse=False)).keys():
                self._left_alone.add(layer)
        self._as_read = {}

    def describe(self) -> tuple[str | None, bool]:
        """Why weights can't be reloaded, if so, and whether the head is tied to the embedding."""
        model = self._worker.get_model()
        return internals.why_not_reloadable(model), internals.has_tied_head(model)

    @torch.no_grad()
    def reload(self, tensors: dict[str, torch.Tensor]) -> tuple[str | None, bool]:
        """Load the tensors. Returns an error, if any, and whether the model may have changed.

        Raising would leave the other ranks' replies unread.
        """
        self._rebuilt, self._has_written = {}, False
        try:
            names = self._reload(tensors)
        except Exception as error:  # noqa: BLE001 - vLLM's loaders raise all kinds
            return f"{type(error).__name__}: {error}", self._has_written
        return None, names is None or bool(names)

    def _reload(self, tensors: dict[str, torch.Tensor]) -> Iterable[str] | None:
        model = self._worker.get_model()
        hooks = internals.ReloadHooks(self._is_rebuilt, self._start_from_present, self._process)
        names = internals.Reload(self._worker, hooks).run(tensors)
        written = internals.find_parameters(model, names)
        for name, (layer, attribute) in written.items() if names is not None else ():
            arrived = attribute in self._rebuilt.get(layer, ()) or internals.stays_in_place(
                attribute
            )
            if self._is_repacked(layer) and not arrived:
                raise WrongReloadError(f"{name!r} did not reach its layer")
        weights = {id(getattr(*place)) for place in written.values()}
        for name, layer in model.named_modules():
            if self._is_repacked(layer):
                continue
            is_packed = internals.has_packed_copy(layer)
            is_new = any(id(weight) in weights for weight in layer.parameters(recurse=False))
            if is_new and (is_packed or internals.derived_tensors(layer)):
                internals.repack(layer)
            if is_packed:
                _check_product(name, layer, layer.weight)
        internals.refresh_fused_gates(model)
        return names

    def _is_repacked(self, layer: nn.Module) -> bool:
        if internals.is_experts(layer):
            return True
        return internals.is_processed(layer) and layer not in self._left_alone

    def _is_rebuilt(self, layer: nn.Module) -> bool:
        self._has_written = True
        return self._is_repacked(layer) or internals.is_attention(layer)

    def _start_from_present(
        self, layer: nn.Module, present: dict[str, torch.Tensor], given: set[str], is_whole: bool
    ) -> None:
        """Fill a layer that vLLM has just allocated, before the given tensors are written to it."""
        self._rebuilt[layer] = given
        self._present = present
        for name, old in present.items() if not is_whole else ():
            new = getattr(layer, name, None)
            if new is None or new is old:
                continue
            if internals.is_experts(layer) and isinstance(new, nn.Parameter):
                new.data.zero_()  # each is given whole, or else kept as it is
            elif internals.is_only_packed(name, old):
                _read_packed_weight(layer, new.data)
            else:
                new.data.copy_(internals.unpacked(layer, name, old).view_as(new))

    def _process(self, process: Callable[[], None], layer: nn.Module) -> None:
        """Have vLLM repack a rebuilt layer, and check that it does so as it did at first."""
        before, weight = _samples(layer), getattr(layer, "weight", None)
        weight = None if weight is None else weight.data
        with internals.repacking_experts(layer):
            process()
        given, name = self._rebuilt[layer], internals.layer_name(layer)
        if layer in self._plain:
            for missed in (given & _unchanged(layer, before)) - self._plain[layer]:
                if before[missed].unique().numel() > _SAMPLE_SIZE // 8:  # or it may only seem so
                    raise WrongReloadError(f"{missed!r} of {name!r} was not repacked")
        if internals.is_experts(layer):
            for key, parameter in layer.named_parameters(recurse=False):
                if key not in given:
                    parameter.data = self._present[key].data
        elif weight is not None and internals.has_packed_copy(layer):
            _check_product(name, layer, weight)


def _samples(layer: nn.Module) -> dict[str, torch.Tensor]:
    """For each of a layer's parameters, some values from all over it, in a tensor of their own."""
    samples = {}
    for name, parameter in layer.named_parameters(recurse=False):
        values = parameter.data
        if values.is_meta or not values.is_floating_point() or values.element_size() < 2:
            continue
        count = min(_SAMPLE_SIZE, values.numel())
        places = torch.arange(count, device="cpu") * 2_654_435_761 % max(values.numel(), 1)
        samples[name] = values.take(places.to(values.device)).float()
    return samples


def _unchanged(layer: nn.Module, before: dict[str, torch.Tensor]) -> set[str]:
    """The parameters whose samples are as they were `before`."""
    return {
        name
        for name, after in _samples(layer).items()
        if name in before and torch.equal(after.nan_to_num(), before[name].nan_to_num())
    }


def _columns(layer: nn.Module, like: torch.Tensor, columns: torch.Tensor) -> torch.Tensor:
    """Some columns of the matrix that a linear layer multiplies by. They are exact."""
    one_hot = like.new_zeros(len(columns), like.shape[1])
    one_hot[range(len(columns)), columns] = 1
    return internals.multiply(layer, one_hot).T


def _read_packed_weight(layer: nn.Module, out: torch.Tensor) -> None:
    """Get back a matrix that only a CPU kernel still holds."""
    for columns in torch.arange(out.shape[1]).split(_IDENTITY_ROWS):
        out[:, columns] = _columns(layer, out, columns)


def _check_product(name: str, layer: nn.Module, weight: torch.Tensor) -> None:
    if weight.ndim == 2:
        columns = torch.linspace(0, weight.shape[1] - 1, 4).long()
        found, expected = _columns(layer, weight, columns), weight[:, columns]
        # A row with a NaN in it, which only the first load can have brought, gives NaN.
        if ((found - expected).abs() > 1e-2 * expected.abs() + 1e-6).any():
            raise WrongReloadError(f"{name!r} does not multiply by its new weights")
