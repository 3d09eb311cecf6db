"""From logits to answers. Runs where the logits are, and waits for their device once a pass."""

import functools
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from .jobs import Job, Read
from .ops import Answer, Pick, Rows
from .transfer import start_download, wait_for

# Engines compute at most this many logits at once for positions inside a sequence.
LOGITS_PER_CHUNK = 1 << 23

Indices = NDArray[np.int64]


class Span(NamedTuple):
    """Positions `start` to `stop - 1` of a job, whose logits are in the rows from `row` on."""

    job: Job
    start: int
    stop: int
    row: int


class Part(NamedTuple):
    """The values from `offset` on of a read's answer, which has `size` of them in all."""

    serial: int  # of the job that it came from
    read_id: int
    offset: int
    size: int
    values: Answer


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


def normalise(logits: torch.Tensor, width: int, out: torch.Tensor | None = None) -> torch.Tensor:
    """[n, any] logits -> [n, width] float32 logprobs, without padding and with -inf for gaps."""
    logits = logits[:, :width].float()
    if logits.shape[1] < width:
        logits = torch.nn.functional.pad(logits, (0, width - logits.shape[1]), value=-torch.inf)
    return torch.log_softmax(logits, dim=-1, out=out)


def with_dead_ends(rows: Rows, logits: torch.Tensor) -> Rows:
    """Put -inf in place of the NaN that `normalise` makes of logits that are all -inf.

    This does wait for the device.
    """
    if not rows.logprobs[:, 0].isnan().any():
        return rows
    dead = (logits[:, : rows.logprobs.shape[1]].float() == -torch.inf).all(1, keepdim=True)
    return rows._replace(logprobs=rows.logprobs.masked_fill_(dead, -torch.inf), dead=dead)


def find_picks(spans: Iterable[Span]) -> Iterator[tuple[Job, Read, Pick]]:
    """Each read that has rows among the spans, with those rows."""
    for job, start, stop, row in spans:
        for read in job.reads:
            low, high = max(start, read.position), min(stop, read.stop)
            if low < high:
                yield job, read, Pick(read.op, row + low - start, low - read.position, high - low)


class Reduction:
    """The answers that a chunk of rows holds, on their way to the host.

    `sent` tells the whole rows that travel another way. Their parts are empty.
    """

    def __init__(
        self,
        rows: Rows,
        picks: Iterable[tuple[Job, Read, Pick]],
        sent: Callable[[Read], bool] = lambda read: False,
    ) -> None:
        self.device = rows.logprobs.device
        rows = rows._replace(hidden=functools.cache(rows.hidden))
        self._by_kind: dict[Hashable, list[tuple[Job, Read, Pick, int]]] = {}
        for job, read, pick in picks:
            kind = None if sent(read) else read.op.kind
            each = 0 if kind is None else read.op.values_per_row(rows)
            self._by_kind.setdefault(kind, []).append((job, read, pick, each))
        # A log-softmax turns any NaN or overflow into a whole row of NaN, so one column tells.
        self._first_column = start_download(rows.logprobs[:, 0].clone())
        self._values = {
            kind: start_download(_compute(rows, [pick for _, _, pick, _ in members]))
            for kind, members in self._by_kind.items()
            if kind is not None
        }

    def parts(self) -> tuple[list[Part], set[Job]]:
        """After a wait for `device`: the parts, and the jobs in which a read met a NaN row."""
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


def _compute(rows: Rows, picks: list[Pick]) -> torch.Tensor:
    values: torch.Tensor = picks[0].op.compute(rows, picks)
    return values


def gather_parts(reductions: Sequence[Reduction]) -> tuple[list[Part], set[Job]]:
    """The `parts` of a whole pass, for one wait for the device."""
    for device in {reduction.device for reduction in reductions}:
        wait_for(device)
    results = [reduction.parts() for reduction in reductions]
    parts = [part for some, _ in results for part in some]
    return parts, {job for _, jobs in results for job in jobs}
