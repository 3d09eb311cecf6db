"""A fixed number of row slots in memory that the caller shares with the workers."""

import mmap
import os
import secrets
import shutil
from typing import Self

import numpy as np

from .._seam.jobs import Answer

_DIRECTORY = "/dev/shm"
# Mapping every page at once spares the steps a page fault for each 1,024 logprobs.
_MAP_FLAGS = mmap.MAP_SHARED | getattr(mmap, "MAP_POPULATE", 0)


class SharedRows:
    """The caller lends a slot to one order. The worker writes the row, then stamps the slot with
    that order's serial, which is how the caller tells a fresh row from a stale one.

    The memory goes when the last process drops it, provided that `unlink` has been called.
    """

    def __init__(self, path: str, count: int, width: int) -> None:
        self.path = path
        with open(path, "r+b") as file:
            memory = mmap.mmap(file.fileno(), _size(count, width), flags=_MAP_FLAGS)
        self.rows = np.frombuffer(memory, np.float32, count * width).reshape(count, width)
        self.stamps = np.frombuffer(memory, np.int64, count, offset=len(memory) - 8 * count)

    @classmethod
    def create(cls, count: int, width: int) -> Self | None:
        """None if the machine cannot spare the memory."""
        path = os.path.join(_DIRECTORY, f"genlm-{secrets.token_hex(16)}")
        size = _size(count, width)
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

    def write(self, slot: int, serial: int, row: Answer) -> None:
        self.rows[slot] = row
        self.stamps[slot] = serial

    def read(self, slot: int, serial: int) -> Answer | None:
        """A view of the slot, if that order's row is in it."""
        return self.rows[slot] if self.stamps[slot] == serial else None


def _size(count: int, width: int) -> int:
    return -(-count * width // 2) * 8 + 8 * count
