"""Turns a step's logits into answers, on the device that holds the logits.

Only the answers are copied to the host, and the host waits for the device once in a step.
"""

import functools
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from .jobs import Job, Piece, Read
from .ops import Answer, Pick, Rows
from .transfer import start_download, wait_for

# A score needs logits for every position. Engines compute at most this many of those at once.
LOGITS_PER_CHUNK = 1 << 23

Indices = NDArray[np.int64]


class Part(NamedTuple):
    """Some or all of a read's answer. A long score arrives in several, from several chunks."""

    serial: int  # of the job that it came from
    read_id: int
    offset: int  # where `values` go in the answer
    size: int  # of the whole answer
    values: Answer


def in_chunks(
    wanted: Iterable[tuple[Job, int, Indices]], width: int
) -> tuple[list[Indices], list[list[Piece]]]:
    """Split the positions that need logits into chunks of at most `LOGITS_PER_CHUNK` logits.

    Each item of `wanted` has a job, the first position wanted, and the indices of that and the
    following positions among the step's tokens. Returns each chunk's indices, and each chunk's
    pieces, which say in the same order whose positions those are.
    """
    size = max(1, LOGITS_PER_CHUNK // width)
    indices: list[Indices] = []
    chunks: list[list[Piece]] = []
    filled = size
    for job, position, rows in wanted:
        indices.append(rows)
        end = position + len(rows)
        while position < end:
            if filled == size:
                chunks.append([])
                filled = 0
            count = min(end - position, size - filled)
            chunks[-1].append(Piece(job, position, position + count))
            position += count
            filled += count
    if not chunks:
        return [], []
    flat = np.concatenate(indices)
    return [flat[i : i + size] for i in range(0, len(flat), size)], chunks


def normalise(logits: torch.Tensor, width: int, out: torch.Tensor | None = None) -> torch.Tensor:
    """The float32 log-softmax of the first `width` columns. Missing columns count as -inf."""
    logits = logits[:, :width].float()
    if logits.shape[1] < width:
        logits = torch.nn.functional.pad(logits, (0, width - logits.shape[1]), value=-torch.inf)
    return torch.log_softmax(logits, dim=-1, out=out)


def with_dead_ends(rows: Rows, logits: torch.Tensor) -> Rows:
    """Mark the rows whose logits are all -inf, and replace the NaN that `normalise` made of them.

    This waits for the device, so it is used only for logits from a user's own function.
    """
    if not rows.logprobs[:, 0].isnan().any():
        return rows
    dead = (logits[:, : rows.logprobs.shape[1]].float() == -torch.inf).all(1, keepdim=True)
    return rows._replace(logprobs=rows.logprobs.masked_fill_(dead, -torch.inf), dead=dead)


def find_picks(pieces: Iterable[Piece | None]) -> Iterator[tuple[Job, Read, Pick]]:
    """Find the reads that want rows of a chunk, and which rows each of them wants.

    The chunk has a row for each position of each piece, in order. `None` stands for one row that
    belongs to no job. Rows before `job.first` have been read already, or are not wanted.
    """
    row = 0
    for piece in pieces:
        if piece is None:
            row += 1
            continue
        job, start, end, _ = piece
        for read in job.reads:
            low, high = max(start, job.first, read.position), min(end, read.end)
            if low < high:
                yield job, read, Pick(read.op, row + low - start, low - read.position, high - low)
        row += end - start


class Reduction:
    """Computes the answers in one chunk of rows, and starts to copy them to the host.

    `is_shared(read)` is true if the read's row goes through shared memory. Its part is then empty.
    """

    def __init__(
        self,
        rows: Rows,
        picks: Iterable[tuple[Job, Read, Pick]],
        is_shared: Callable[[Read], bool] = lambda read: False,
    ) -> None:
        self.device = rows.logprobs.device
        rows = rows._replace(hidden=functools.cache(rows.hidden))
        # The int is how many values the op gives for each row.
        self._by_kind: dict[Hashable, list[tuple[Job, Read, Pick, int]]] = {}
        for job, read, pick in picks:
            kind = None if is_shared(read) else read.op.kind
            each = 0 if kind is None else read.op.values_per_row(rows)
            self._by_kind.setdefault(kind, []).append((job, read, pick, each))
        # A log-softmax turns any NaN or overflow into a whole row of NaN, so one column tells.
        self._first_column = start_download(rows.logprobs[:, 0].clone())
        self._values = {}
        for kind, members in self._by_kind.items():
            if kind is not None:
                same_kind = [pick for _, _, pick, _ in members]
                self._values[kind] = start_download(same_kind[0].op.compute(rows, same_kind))

    def parts(self) -> tuple[list[Part], set[Job]]:
        """The parts, and the jobs in which a read met a NaN row. Wait for `device` first."""
        is_nan = np.isnan(self._first_column.numpy())
        parts: list[Part] = []
        nan_jobs: set[Job] = set()
        any_nan = is_nan.any()
        for kind, members in self._by_kind.items():
            values = np.empty(0, np.float32) if kind is None else self._values[kind].numpy()
            end = 0
            for job, read, (op, row, offset, size), each in members:
                start, end = end, end + size * each
                if any_nan and is_nan[row : row + size].any():
                    nan_jobs.add(job)
                else:
                    part = Part(
                        job.serial, read.id, offset * each, op.span * each, values[start:end]
                    )
                    parts.append(part)
        return parts, nan_jobs


def gather_parts(reductions: Sequence[Reduction]) -> tuple[list[Part], set[Job]]:
    """Wait for the device once, and return the `parts` of all of a step's reductions."""
    for device in {reduction.device for reduction in reductions}:
        wait_for(device)
    results = [reduction.parts() for reduction in reductions]
    parts = [part for some, _ in results for part in some]
    return parts, {job for _, jobs in results for job in jobs}
