"""Follows the changes to a torch model."""

import contextlib
import functools
import threading
from collections.abc import Callable, Collection, Mapping

import torch
from torch import nn

from .._calls.front import Front
from .._checkpoints.adapter_sources import applies_lora, disabled_lora_weights, shares_lora
from .._local.code_watch import CodeWatch
from .._local.follower import Follower
from .._local.network import Network
from .._reduce.transfer import exclusive
from ..errors import BackendError
from ._module_copy import copy_modules, logits_if_patched, settle
from ._module_watch import ModuleWatch
from ._network import TorchNetwork
from ._tower_watch import TowerWatch
from ._training import watch_optimizers
from ._traits import custom_forwards, custom_hooks, find_calls
from ._trial import Trial
from ._weight_watch import WeightWatch, version_of

_IN_A_STEP = (
    "an optimizer is writing to this model's weights, so ask between its steps; "
    "if its last step failed, call clear_cache()"
)
_NEW_TOWER = "the model's vision tower or projector has changed"


class TorchFollower(Follower):
    """Follows a model whole, except that the user can have it leave peft's adapters off.

    Attributes:
        parameter_ids: Those of the parameters that rows depend on.
    """

    device: torch.device

    def __init__(self, model: nn.Module, prepack_weights: bool) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"hf_model must be a torch module, not {type(model).__name__}")
        self._prepack_weights = prepack_weights
        self._weights, self._modules = WeightWatch(), ModuleWatch(nn.Module())
        self._tower: TowerWatch | None = None  # once an image has been encoded
        self._leaves_lora_off = False
        self._is_just_cleared = False  # no call has come since `start_afresh`
        self._began_with_lora = applies_lora(model)  # as of that, or of loading
        super().__init__(model)

    def attach(self, front: Front) -> None:
        super().attach(front)
        self._drop_images = front.drop_images
        watch_optimizers(self)

    def start_afresh(self, model: nn.Module) -> None:
        if threading.current_thread() is not self._engine.thread:  # so not for `update_weights`
            self._began_with_lora, self._is_just_cleared = applies_lora(model), True
            self._leaves_lora_off = not self._began_with_lora and bool(disabled_lora_weights(model))
        super().start_afresh(model)

    def catch_up(self) -> None:
        # Only a `with model.disable_adapter():` that held no call is meant to last.
        if self._is_just_cleared and self._leaves_lora_off and (model := self.model) is not None:
            self._leaves_lora_off = applies_lora(model)
        self._is_just_cleared = False
        super().catch_up()

    def expect_adapter(self, source: object) -> None:
        """If a base model's own adapter is to get a name, leave it out of calls without one."""
        if (
            not self._began_with_lora
            and isinstance(source, nn.Module)
            and shares_lora(self.model, source)
        ):
            with exclusive(self.device), self._lock:
                self._is_behind |= not self._leaves_lora_off
                self._leaves_lora_off, self._is_just_cleared = True, False

    def copy_for_images(self) -> nn.Module:
        """A copy of the model to encode an image with. Its tower is watched from now on."""
        with exclusive(self.device), self._lock:
            self._engine.check_alive()
            copied = self._plain_copy()
            self._tower = self._tower or TowerWatch(self.model, copied)
            return copied

    def after_encoding(self) -> None:
        with self._lock:
            if self._tower is not None:
                self._tower.accept_records()

    def before_writes(self) -> None:
        with contextlib.suppress(BackendError):  # it is closed, or this is its own thread
            self._engine.check_may_wait()
            self._committer.drain_and_refuse(_IN_A_STEP)

    def after_writes(self, parameter_ids: set[int]) -> None:
        if self._engine.failure is None:
            with exclusive(self.device), self._lock:
                was_behind, self._is_behind = self._is_behind, True
                self._reread(parameter_ids | self._weights.take_written())
                self._batcher.clear_rows()
                self._is_behind = was_behind
            self._batcher.refusal = None

    def _copy(self) -> Callable[[], Network]:
        model = self.model
        settle(model)
        originals_logits = logits_if_patched(model)  # first, since a pass may set attributes
        copy = copy_modules(model, originals_logits, self._accept, self._leaves_lora_off)
        self.device = next(model.parameters(), torch.empty(0)).device
        modules, trial = list(model.modules()), Trial(copy.model, self.device)
        patches = [*custom_forwards(model), *find_calls(model, copy.configs).foreign]
        run = functools.partial(self._between_steps, trial.run)
        self._code = CodeWatch(custom_hooks(model), patches, modules, run, version_of)
        self._modules = ModuleWatch(model, self._code.reached)
        for module, names in zip(modules, trial.set_attributes, strict=False):  # none if not run
            if names:
                self._modules.ignore(module, names)
        read = [value for value in self._code.values if isinstance(value, torch.Tensor)]
        values = (value for module in model.modules() for value in vars(module).values())
        unused = disabled_lora_weights(copy.model)
        tensors = [*model.parameters(), *model.buffers(), *filter(torch.is_tensor, values), *read]
        ignored = {*unused, *trial.written}
        self._weights.watch(tensor for tensor in tensors if id(tensor) not in ignored)
        self.parameter_ids = set(map(id, [*model.parameters(), *read])) - unused
        return functools.partial(TorchNetwork, copy, self._prepack_weights)

    def _plain_copy(self) -> nn.Module:
        return copy_modules(self.model, None, self._accept, self._leaves_lora_off).model

    def _renew_copy(self) -> None:
        super()._renew_copy()
        if (old := self._tower) is not None:
            new = TowerWatch(self.model, self._plain_copy())
            if old.differs_from(new):
                self._drop_images(_NEW_TOWER)
            self._tower = new

    def _reread(self, weight_ids: Collection[int]) -> None:
        super()._reread(weight_ids)
        if self._tower is not None and self._tower.is_changed_by(weight_ids):
            self._drop_images(_NEW_TOWER)
            self._tower = None

    def _accept(self, module: nn.Module, attributes: Mapping[str, object]) -> None:
        self._modules.accept(module, attributes)

    def _forget(self) -> None:
        self._code = CodeWatch([], [], [], bool, version_of)
        self._modules, self.parameter_ids = ModuleWatch(nn.Module()), set()
        self._weights.watch([])
        self._tower = None

    def _is_rearranged(self) -> bool:
        return self._weights.has_moved or self._modules.has_changed() or self._code.has_changed()

    def _is_written(self) -> bool:
        return self._weights.is_written()

    def _take_written(self) -> Collection[int]:
        written = self._weights.take_written()
        if not self.parameter_ids.isdisjoint(written):  # DDP writes to buffers in every pass
            self._batcher.freshness.updates += 1
        return written
