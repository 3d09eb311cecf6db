"""A device with one stream, on which each forward pass takes a fixed time and no CPU.

Values are really computed at once, on the CPU. The device only makes their readers wait. Its hooks
are in torch and on the model, so it treats stock vLLM and this library alike.
"""

import os
import time

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves
from vllm.v1.executor.uniproc_executor import UniProcExecutor
from vllm.v1.worker.cpu_worker import CPUWorker

from . import MILLISECONDS

_METHODS = "numpy tolist item cpu nonzero __array__ __bool__ __int__ __float__ __index__"
BLOCKING_READS = {torch.nonzero, *(getattr(Tensor, name) for name in _METHODS.split())}


def sleep_until(moment):
    if (seconds := moment - time.monotonic()) > 0:
        time.sleep(seconds)


class Stream:
    def __init__(self, step_seconds):
        self.step_seconds = step_seconds
        self.idle_at = 0.0

    def launch(self):
        self.idle_at = max(self.idle_at, time.monotonic()) + self.step_seconds

    def synchronize(self, device=None):
        sleep_until(self.idle_at)


STREAM = Stream(float(os.environ[MILLISECONDS]) / 1000)


class Event:
    def __init__(self, *args, **kwargs):
        self.due = 0.0

    def record(self, stream=None):
        self.due = STREAM.idle_at

    def query(self):
        return self.due <= time.monotonic()

    def synchronize(self):
        sleep_until(self.due)


class OnDevice(Tensor):
    """The model's output, and all that is computed from it. Reading it waits for the stream."""

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        is_download = func is Tensor.to and "cpu" in (*args[1:2], kwargs.get("device"))
        if not (is_download or func in BLOCKING_READS):
            return super().__torch_function__(func, (cls,), args, kwargs)
        with torch._C.DisableTorchFunctionSubclass():
            result = func(args[0].as_subclass(Tensor), *args[1:], **kwargs)
        if not kwargs.get("non_blocking"):
            STREAM.synchronize()
            return result
        download = result.as_subclass(Download)
        download.due = STREAM.idle_at
        return download


class Download(Tensor):
    """A copy on its way to the host. Using it waits for that copy, but not for later steps."""

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        if func.__name__ != "__get__":  # such as its shape
            sleep_until(max(getattr(each, "due", 0) for each in tree_leaves((args, kwargs))))
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs or {})


class TimedWorker(CPUWorker):
    def __init__(self, *args, **kwargs):
        torch.Event = torch.cuda.Event = Event
        torch.accelerator.synchronize = STREAM.synchronize
        UniProcExecutor.sample_tokens = sample_tokens
        super().__init__(*args, **kwargs)

    def load_model(self, *args, **kwargs):
        super().load_model(*args, **kwargs)
        model = self.get_model()
        forward, compute_logits = model.forward, model.compute_logits

        def launch(*args, **kwargs):
            STREAM.launch()
            return forward(*args, **kwargs).as_subclass(OnDevice)

        model.forward = launch
        model.compute_logits = lambda x: compute_logits(x.as_subclass(Tensor)).as_subclass(OnDevice)


def sample_tokens(self, *args, non_block=False, stock=UniProcExecutor.sample_tokens):
    """Hold back sampled tokens until their step is done, even if they were read by a plain copy."""
    future, due = stock(self, *args, non_block=True), STREAM.idle_at
    result = future.result
    future.result = lambda timeout=None: sleep_until(due) or result(timeout)
    return future if non_block else future.result()
