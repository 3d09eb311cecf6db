"""Makes the `Step` that says which queries read the rows that some pieces give."""

import itertools
from collections.abc import Iterable, Iterator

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
    indices: list[Indices] = []
    chunks: list[list[Piece]] = []
    sizes, edges, room = _chunk_sizes(width, device), [0], 0
    for job, position, rows in wanted:
        indices.append(rows)
        end = position + len(rows)
        while position < end:
            if not room:
                chunks.append([])
                room = next(sizes)
                edges.append(edges[-1] + room)
            count = min(end - position, room)
            chunks[-1].append(as_piece((job, position, position + count, None)))
            position += count
            room -= count
    if not chunks:
        return [], []
    flat = indices[0] if len(indices) == 1 else np.concatenate(indices)
    return [flat[low:high] for low, high in itertools.pairwise(edges)], chunks


def _chunk_sizes(width: int, device: str) -> Iterator[int]:
    """How many rows each of a step's chunks may have, in order.

    On a CPU each has a row fewer than the one before, and they start again before reaching half.
    glibc pads a request for aligned memory, so a freed chunk is often too small for another of the
    same size, and with equal chunks the heap would grow to hold the whole step's logits. Elsewhere
    they must be equal: MLX keeps freed buffers, and reuses one only for about the same size.
    """
    has_own_memory = device.startswith(ACCELERATORS)
    most = max(1, (LOGITS_PER_ACCELERATOR_CHUNK if has_own_memory else LOGITS_PER_CHUNK) // width)
    return itertools.cycle(range(most, most // 2, -1) if device == "cpu" else [most])
