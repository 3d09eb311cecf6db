"""What the engine's thread must do about a model's accelerator."""

import contextlib
from collections.abc import Iterator

import torch


@contextlib.contextmanager
def on_device(device: torch.device) -> Iterator[None]:
    """Make a device the thread's current one, on which Triton launches. A thread starts on 0."""
    if device.type not in ("cpu", "meta", "mps") and device.index is not None:
        torch.get_device_module(device).set_device(device)
    yield


@contextlib.contextmanager
def without_cudnn_attention() -> Iterator[None]:
    """Keep torch from cuDNN's attention, which builds a plan for each new number of keys."""
    enabled = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        if enabled:  # not otherwise: another model's step may have turned it off, and on again
            torch.backends.cuda.enable_cudnn_sdp(True)
