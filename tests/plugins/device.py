"""A worker extension that makes a CPU count the waits which an accelerator would have."""

import contextlib
from typing import ClassVar
from unittest.mock import patch

import torch

from .workers import Inspector

_READS = "numpy tolist item cpu __array__ __bool__ __int__ __float__ __index__"
BLOCKING = {getattr(torch.Tensor, name) for name in _READS.split()}


class Stream:
    launched = 0  # forward passes
    is_fast = False  # if so, a pass has always ended when anyone asks
    waits: ClassVar = []  # for each: the pass that was waited for, and the last that was launched


class Event:
    number = 0

    def record(self):
        self.number = Stream.launched

    def query(self):
        return Stream.is_fast

    def synchronize(self):
        Stream.waits.append((self.number, Stream.launched))


class OnDevice(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        if func in BLOCKING:
            Stream.waits.append((Stream.launched, Stream.launched))
        result = super().__torch_function__(func, types, args, kwargs)
        is_download = func is torch.Tensor.to and args[1:2] == ("cpu",)
        return result.as_subclass(torch.Tensor) if is_download else result


class Watcher(Inspector):
    def start_watching(self, is_fast):
        model, self.patches = self.get_model(), contextlib.ExitStack()
        forward, compute_logits = model.forward, model.compute_logits
        Stream.launched, Stream.is_fast, Stream.waits = 0, is_fast, []

        def launch(*args, **kwargs):
            Stream.launched += 1
            return forward(*args, **kwargs)

        def logits_on_device(hidden):
            return compute_logits(hidden).as_subclass(OnDevice)

        for each in (
            patch.object(model, "forward", launch),
            patch.object(model, "compute_logits", logits_on_device),
            patch.object(torch, "Event", Event),
        ):
            self.patches.enter_context(each)

    def kept_steps(self):
        return len(self._genlm_capture._kept)

    def stop_watching(self):
        self.patches.close()
        return Stream.waits
