"""Moves data to and from a model's device without waiting for it."""

import contextlib
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

ACCELERATORS = "cuda", "xpu"  # the devices with memory of their own

_MOST_PINNED = 32 << 20  # bytes of one upload, since torch never gives pinned memory back
_MPS_LOCK = threading.RLock()


def exclusive(device: torch.device | None) -> contextlib.AbstractContextManager[object]:
    """The lock to hold while using a device. MPS aborts if two threads use it at once."""
    return _MPS_LOCK if device is not None and device.type == "mps" else contextlib.nullcontext()


def is_on_host(tensor: torch.Tensor) -> bool:
    """Whether the values are plain memory of the host. Reading any others waits for a device."""
    return type(tensor) is torch.Tensor and tensor.is_cpu


def upload(array: NDArray[np.generic], device: torch.device) -> torch.Tensor:
    """Start copying an array to a device. On a CPU the result shares the array's memory."""
    tensor = torch.from_numpy(array)
    if device.type == "cpu":
        return tensor
    if device.type in ACCELERATORS and array.nbytes <= _MOST_PINNED:
        tensor = tensor.pin_memory()  # a copy from pageable memory may wait for earlier kernels
    # MPS would read the source after it is freed; the others stage it before returning.
    return tensor.to(device, non_blocking=device.type != "mps")


def start_download(tensor: torch.Tensor) -> torch.Tensor:
    """Start a copy to the host. Call `wait_for(tensor.device)` before reading it."""
    if is_on_host(tensor):
        return tensor
    return tensor.to("cpu", non_blocking=tensor.device.type != "mps")  # MPS cannot pin memory


def wait_for(device: torch.device) -> None:
    if device.type not in ("cpu", "mps"):
        torch.accelerator.current_stream(device).synchronize()


def mark_stream(device: torch.device) -> torch.Event:
    """Record an event that fires when the device has done all the work queued so far."""
    # A CUDA event spins by default, which can hold up the other ranks' calls to the driver.
    event: Any = torch.cuda.Event(blocking=True) if device.type == "cuda" else torch.Event()
    event.record()
    return event


def select_rows(matrix: torch.Tensor, rows: Sequence[int]) -> torch.Tensor:
    """`matrix[rows]`, as a view if the rows are consecutive."""
    if list(rows) == list(range(rows[0], rows[0] + len(rows))):
        return matrix if len(rows) == len(matrix) else matrix[rows[0] : rows[0] + len(rows)]
    return matrix.index_select(0, upload(np.array(rows), matrix.device))
