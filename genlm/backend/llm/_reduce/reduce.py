"""Turns a step's logits into answers, on the device that holds the logits.

Only the answers are copied to the host, and the host waits for the device once in a step.
"""

import functools
import itertools
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence

import msgspec
import numpy as np
import torch
from numpy.typing import NDArray

from .._schedule.jobs import Job, Piece, Read
from .ops import Answer, AnyOp, Drawing, GuidedStep, Pick, Rows
from .transfer import ACCELERATORS, start_download, upload, wait_for

# A score needs logits for every position. Engines compute at most this many of those at once.
LOGITS_PER_CHUNK = 1 << 23
# Each chunk reads the whole output head, which takes an accelerator longer than the product does.
LOGITS_PER_ACCELERATOR_CHUNK = 1 << 26

Indices = NDArray[np.int64]

_NO_VALUES = np.empty(0, np.float32)


class Part(msgspec.Struct, gc=False):
    """Some or all of a read's answer. A long score arrives in several, from several chunks."""

    serial: int  # of the job that it came from
    read_id: int
    offset: int  # where `values` go in the answer
    size: int  # of the whole answer
    values: Answer


def in_chunks(
    wanted: Iterable[tuple[Job, int, Indices]], width: int, device: str
) -> tuple[list[Indices], list[list[Piece]]]:
    """Split the positions that need logits into chunks of a size that suits the device.

    Each item of `wanted` has a job, the first position wanted, and the indices of that and the
    following positions among the step's tokens. Returns each chunk's indices, and each chunk's
    pieces, which say in the same order whose positions those are.
    """
    has_own_memory = device.startswith(ACCELERATORS)
    size = max(1, (LOGITS_PER_ACCELERATOR_CHUNK if has_own_memory else LOGITS_PER_CHUNK) // width)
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


class ReadPick(Pick[AnyOp], gc=False):
    """A pick, and whose it is."""

    job: Job
    read: Read


Draws = tuple[list[ReadPick], torch.Tensor]  # picks that draw, and their values on the device


def find_picks(pieces: Iterable[Piece | None]) -> list[ReadPick]:
    """Find the reads that want rows of a chunk, and which rows each of them wants.

    The chunk has a row for each position of each piece, in order. `None` stands for one row that
    belongs to no job. Rows before `job.first` have been read already, or are not wanted.
    """
    picks, row = [], 0
    for piece in pieces:
        if piece is None:
            row += 1
            continue
        job, start, end, _ = piece
        first = start if start > job.first else job.first  # `max` takes several times as long
        for read in job.reads:
            op, position = read.op, read.position
            low, high = first if first > position else position, position + op.span
            if (size := (end if end < high else high) - low) > 0:
                picks.append(ReadPick(op, row + low - start, low - position, size, job, read))
        row += end - start
    return picks


def guided_draws(picks: Iterable[ReadPick]) -> list[ReadPick]:
    """The picks that draw under a grammar, and so need a mask from `Backlog.masks`."""
    return [pick for pick in picks if type(pick.op) is GuidedStep and pick.op.draws_in(pick)]


def put_masks(picks: Iterable[ReadPick], masks: Mapping[int, bytes]) -> None:
    """Give each of `guided_draws` its mask, by read id."""
    for pick in picks:
        pick.op = msgspec.structs.replace(pick.op, mask=masks[pick.read.id])


class Reduction:
    """Computes the answers in one chunk of rows, and starts to copy them to the host.

    If `has_buffers`, a read with a buffer gets its row through that. Its part is then empty.
    """

    def __init__(self, rows: Rows, picks: Iterable[ReadPick], has_buffers: bool = False) -> None:
        self.device = rows.logprobs.device
        rows = rows._replace(hidden=functools.cache(rows.hidden))
        by_kind: defaultdict[Hashable, list[ReadPick]] = defaultdict(list)
        for pick in picks:
            is_in_buffer = has_buffers and pick.read.buffer is not None
            by_kind[None if is_in_buffer else pick.op.kind].append(pick)
        # A log-softmax turns any NaN or overflow into a whole row of NaN, so one column tells.
        self._first_column = start_download(rows.logprobs[:, 0].clone())
        self._in_buffers = by_kind.pop(None, [])
        # For each kind: its picks, how many values each gives for a row, and all those values.
        self._kinds: list[tuple[list[ReadPick], list[int], torch.Tensor]] = []
        self.draws: list[Draws] = []
        for some in by_kind.values():
            values = some[0].op.compute(rows, some)  # type: ignore[arg-type]
            counts = [pick.op.values_per_row(rows) for pick in some]
            self._kinds.append((some, counts, start_download(values)))
            if isinstance(some[0].op, Drawing):
                self.draws.append((some, values))

    def parts(self) -> tuple[list[Part], set[Job]]:
        """The parts, and the jobs in which a read met a NaN row. Wait for `device` first."""
        picks = self._in_buffers.copy()
        parts = [Part(pick.job.serial, pick.read.id, 0, 0, _NO_VALUES) for pick in picks]
        for some, counts, tensor in self._kinds:
            picks += some
            values, end = tensor.numpy(), 0
            for pick, each in zip(some, counts, strict=True):
                start, end = end, end + pick.size * each
                offset, size = pick.offset * each, pick.op.span * each
                parts.append(Part(pick.job.serial, pick.read.id, offset, size, values[start:end]))
        is_nan = np.isnan(self._first_column.numpy())
        if not is_nan.any():
            return parts, set()
        met_nan = [is_nan[pick.row : pick.row + pick.size].any() for pick in picks]
        sound = [part for part, is_bad in zip(parts, met_nan, strict=True) if not is_bad]
        return sound, {pick.job for pick in itertools.compress(picks, met_nan)}


def drawn_tokens(draws: Iterable[Draws], read_ids: Iterable[int]) -> torch.Tensor | None:
    """The last token that each of these reads draws, or -1, as floats that stay on the device.

    A read that is not among the `draws` gets the first token, which only makes a useless guess.
    The result is None if there are no draws.
    """
    places: dict[int, int] = {}
    tables, end = [], 0
    for picks, values in draws:
        tables.append(values)
        for pick in picks:
            end += 4 * pick.size
            if pick.offset + pick.size == pick.op.span:
                places[pick.read.id] = end - 4
    if not tables:
        return None
    table = tables[0] if len(tables) == 1 else torch.cat(tables)
    return table.index_select(
        0, upload(np.array([places.get(i, 0) for i in read_ids]), table.device)
    )


def join_parts(reductions: Iterable[Reduction]) -> tuple[list[Part], set[Job]]:
    """The `parts` of several reductions, which their device must have finished."""
    results = [reduction.parts() for reduction in reductions]
    parts = [part for some, _ in results for part in some]
    return parts, {job for _, jobs in results for job in jobs}


def gather_parts(reductions: Sequence[Reduction]) -> tuple[list[Part], set[Job]]:
    """Wait for the device once, and return the `parts` of all of a step's reductions."""
    for device in {reduction.device for reduction in reductions}:
        wait_for(device)
    return join_parts(reductions)
