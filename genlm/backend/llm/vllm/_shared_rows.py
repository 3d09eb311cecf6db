"""A fixed number of row buffers in memory that the caller shares with the workers."""

import contextlib
import itertools
import mmap
import os
import secrets
import shutil
import weakref
from collections.abc import Iterable, Sequence
from typing import Self

import numpy as np
import torch

from .._batch import Floats
from .._reduce.transfer import select_rows

_DIRECTORY = "/dev/shm"
# Mapping every page at once spares the steps a page fault for each 1,024 logprobs.
_MAP_FLAGS = mmap.MAP_SHARED | getattr(mmap, "MAP_POPULATE", 0)


class SharedRows:
    """The caller takes a buffer for a query, and a worker writes that query's row to it.

    The memory goes when the last process drops it, provided that `unlink` has been called.
    """

    def __init__(self, path: str, count: int, width: int) -> None:
        self.path = path
        with open(path, "r+b") as file:
            memory = mmap.mmap(file.fileno(), 4 * count * width, flags=_MAP_FLAGS)
        self.rows = np.frombuffer(memory, np.float32).reshape(count, width)
        self._free = bytearray(b"\1" * count)
        self._lent: dict[int, tuple[weakref.ref[Floats], int]] = {}  # by the reference's id
        self._dropped: list[weakref.ref[Floats]] = []  # of those. Any thread may append one.
        self._pinned = False

    # For the caller.

    @classmethod
    def create(cls, count: int, width: int) -> Self | None:
        """None if the machine cannot spare the memory."""
        path = os.path.join(_DIRECTORY, f"genlm-{secrets.token_hex(16)}")
        size = 4 * count * width
        try:
            if size > shutil.disk_usage(_DIRECTORY).free // 2:  # vLLM's own queues live there too
                return None
            descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
        except OSError:
            return None
        try:
            # Claim the pages now. Running out of them later, at a write, would be a SIGBUS.
            os.posix_fallocate(descriptor, 0, size)
            return cls(path, count, width)
        except OSError:
            os.unlink(path)
            return None
        finally:
            os.close(descriptor)

    def unlink(self) -> None:
        os.unlink(self.path)

    @property
    def taken(self) -> int:
        """How many buffers belong to queries, as opposed to being free or lent."""
        return self._free.count(0) - len(self._lent)

    @property
    def lent(self) -> int:
        return len(self._lent) - len(self._dropped)

    def take(self, count: int) -> Sequence[int]:
        """Up to `count` buffers. They are consecutive where possible, to be written in one go."""
        while self._dropped:
            self._free[self._lent.pop(id(self._dropped.pop()))[1]] = True
        start = self._free.find(b"\1" * count)
        if start >= 0:
            self._free[start : start + count] = bytes(count)
            return range(start, start + count)
        buffers: list[int] = np.flatnonzero(np.frombuffer(bytes(self._free), np.uint8))[
            :count
        ].tolist()
        for buffer in buffers:
            self._free[buffer] = False
        return buffers

    def release(self, buffers: Iterable[int]) -> None:
        for buffer in buffers:
            self._free[buffer] = True

    def lend(self, buffers: Sequence[int]) -> list[Floats]:
        """The rows in some buffers, not copied. A buffer is free again once its array is dropped.

        So the row cache can keep them. A view of such an array would not hold its buffer.
        """
        rows: list[Floats] = list(map(self.rows.__getitem__, buffers))
        for row, buffer in zip(rows, buffers, strict=True):
            reference = weakref.ref(row, self._dropped.append)
            self._lent[id(reference)] = reference, buffer
        return rows

    # For either.

    def pin(self, device: torch.device) -> None:
        """Let a CUDA or ROCm device use the buffers in the background, if it can."""
        if device.type != "cuda":
            return
        driver = torch.cuda.cudart()
        with torch.cuda.device(device):
            status = driver.cudaHostRegister(self.rows.ctypes.data, self.rows.nbytes, 0)
        self._pinned = status == driver.cudaError.success
        if self._pinned:
            # Or the device would write to these pages in place of whatever is mapped here next.
            weakref.finalize(self, _unpin, self.rows).atexit = False
        else:
            with contextlib.suppress(RuntimeError):  # the next kernel reports and clears the error
                torch.zeros(1, device=device).add_(1)

    # For a worker.

    def tensor(self, start: int, count: int) -> torch.Tensor:
        return torch.from_numpy(self.rows[start : start + count])

    def write(self, logprobs: torch.Tensor, rows_by_buffer: dict[int, int]) -> None:
        """Copy rows from any device straight to their buffers. Wait for the device afterwards."""
        buffers = sorted(rows_by_buffer)
        source = select_rows(logprobs, [rows_by_buffer[buffer] for buffer in buffers])
        edges = [0, *(np.flatnonzero(np.diff(buffers) != 1) + 1).tolist(), len(buffers)]
        for low, high in itertools.pairwise(edges):
            self.tensor(buffers[low], high - low).copy_(source[low:high], non_blocking=self._pinned)


def _unpin(rows: Floats) -> None:
    torch.cuda.cudart().cudaHostUnregister(rows.ctypes.data)
