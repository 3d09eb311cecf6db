"""The parts of jobs that a path is given, and how their rows are cut into chunks."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import torch

from ..._seam.engine import Work
from ..._seam.jobs import TOKEN_BYTES, Job
from ..._seam.reduce import LOGITS_PER_CHUNK, Span
from .tree import Indices

Chunks = Iterator[tuple[torch.Tensor, list[Span]]]


class Ask(NamedTuple):
    """The logits at positions `first` to `length - 1` of a job."""

    job: Job
    first: int
    length: int

    def tokens(self, start: int, stop: int) -> bytes:
        return self.job.tokens[start * TOKEN_BYTES : stop * TOKEN_BYTES]


class Path(ABC):
    """One way to compute rows and keep KV state."""

    name: str
    max_length: int  # of the contexts that it takes
    peak_bytes = 0

    @abstractmethod
    def forward(self, asks: list[Ask], work: Work) -> Chunks: ...

    @abstractmethod
    def clear(self) -> None: ...

    @abstractmethod
    def drop(self, adapter_id: int) -> None: ...


def in_chunks(
    wanted: Iterable[tuple[Job, int, Indices]], width: int
) -> tuple[list[Indices], list[list[Span]]]:
    """Cut (job, first position, rows of a pass) into chunks of bounded logits."""
    size = max(1, LOGITS_PER_CHUNK // width)
    parts: list[Indices] = []
    spans: list[list[Span]] = []
    filled = size
    for job, position, rows in wanted:
        parts.append(rows)
        end = position + len(rows)
        while position < end:
            if filled == size:
                spans.append([])
                filled = 0
            count = min(end - position, size - filled)
            spans[-1].append(Span(job, position, position + count, filled))
            position += count
            filled += count
    if not spans:
        return [], []
    flat = np.concatenate(parts)
    return [flat[i : i + size] for i in range(0, len(flat), size)], spans
