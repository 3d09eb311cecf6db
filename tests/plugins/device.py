"""A worker extension that makes a CPU count the waits which an accelerator would have."""

import contextlib
import gc
import time
from pathlib import Path
from types import SimpleNamespace
from typing import ClassVar
from unittest.mock import patch

import torch

from genlm.backend.llm._wire import encode
from genlm.backend.llm.vllm._core.scheduler import _JobScheduler
from genlm.backend.llm.vllm._messages import KEY, Message

from ..support.call_counts import CallCounter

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


def all_objects():
    gc.unfreeze()  # vLLM hides what it made at start-up from the collector
    objects = gc.get_objects()
    gc.freeze()
    return objects


class Watcher:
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

    def hold_until(self, started, go):
        """Keep the engine core from its messages, so that it takes several before a step."""
        Path(started).touch()
        while not Path(go).exists():
            time.sleep(0.001)

    def clear_cache_in_passes(self, numbers):
        """Deliver that message while these passes run, as vLLM may with several workers."""
        (scheduler,) = [each for each in all_objects() if issubclass(type(each), _JobScheduler)]
        params = SimpleNamespace(extra_args={KEY: encode(Message(clear_kv=True))})
        request = SimpleNamespace(request_id="early", client_index=0, sampling_params=params)
        forward = self.get_model().forward

        def launch(*args, **kwargs):
            if Stream.launched + 1 in numbers:
                scheduler.add_request(request)
            return forward(*args, **kwargs)

        self.patches.enter_context(patch.object(self.get_model(), "forward", launch))

    def staged_tokens(self):
        """From now on, count the tokens that Runner V2 stages. Returns how many since last time."""
        ids = self.model_runner.req_states.all_token_ids
        if not hasattr(self, "staged"):
            stage, self.staged = ids.stage_write, []
            ids.stage_write = lambda *args: self.staged.append(len(args[2])) or stage(*args)
        total = sum(self.staged)
        self.staged.clear()
        return total

    def count_calls(self, is_on):
        """Start or stop counting our Python calls. The engine core runs on this thread too."""
        self.counter = vars(self).get("counter") or CallCounter()
        (self.counter.start if is_on else self.counter.stop)()

    def take_calls(self):
        return self.counter.take()

    def kept_steps(self):
        return len(self._genlm_capture._kept)

    def stop_watching(self):
        self.patches.close()
        return Stream.waits
