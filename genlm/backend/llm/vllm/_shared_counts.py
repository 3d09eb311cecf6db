"""An engine core's counts of work, in a mapped file, so that reading them takes no message."""

import dataclasses
import os

import numpy as np

from .._schedule.work import Work


class SharedCounts:
    """The caller creates the file and the core writes to it. A core on another host can't see it,
    so the caller also takes in the counts that come with each reply."""

    def __init__(self, path: str | os.PathLike[str], create: bool) -> None:
        size = len(dataclasses.fields(Work))
        self._counts = np.memmap(path, np.int64, "w+" if create else "r+", shape=size)
        self.replied = Work()

    def write(self, work: Work) -> None:
        self._counts[:] = list(vars(work).values())

    def read(self) -> list[int]:
        return list(map(max, self._counts.tolist(), vars(self.replied).values()))
