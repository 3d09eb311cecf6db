"""Makes the `Step` that says which queries read the rows that some pieces give."""

from collections.abc import Iterable

import numpy as np

from .._batch import Step
from .._reduce.reduce import AnyStep, Indices
from .._reduce.transfer import ACCELERATORS
from .jobs import Job, Piece, as_piece

# A score needs logits for every position. Engines compute at most this many of those at once.
LOGITS_PER_CHUNK = 1 << 23
# Each chunk reads the whole output head, which takes an accelerator longer than the product does.
LOGITS_PER_ACCELERATOR_CHUNK = 1 << 26


def step_of(pieces: Iterable[tuple[Job, int, int, object]]) -> tuple[AnyStep, list[Job]]:
    """Make the `Step` for logits with a row for each position of each piece, in order.

    Also returns the job of each of the step's queries.
    """
    entries, jobs, row = [], [], 0
    for job, start, end, _ in pieces:
        for read in job.reads:
            position = read.position
            low = start if start > position else position  # `max` takes several times as long
            if (size := (end if end < read.end else read.end) - low) > 0:
                entries.append(
                    (
                        read.id,
                        read.op,
                        read.mask,
                        read.seed,
                        row + low - start,
                        size,
                        low - position,
                    )
                )
                jobs.append(job)
        row += end - start
    return Step(*zip(*entries, strict=True)), jobs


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
            chunks[-1].append(as_piece((job, position, position + count, None)))
            position += count
            filled += count
    if not chunks:
        return [], []
    flat = indices[0] if len(indices) == 1 else np.concatenate(indices)
    return [flat[i : i + size] for i in range(0, len(flat), size)], chunks
