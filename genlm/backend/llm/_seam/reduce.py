"""From logits to answers. Runs where the logits are, and never waits for their device."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch

from ..errors import BackendError
from .draw import draw, upload
from .jobs import Answer, Chosen, Draw, Job, Op, Row, Score, Top, unpack

# Engines compute at most this many logits at once for positions inside a sequence.
LOGITS_PER_CHUNK = 1 << 23


class Span(NamedTuple):
    """Positions `start` to `stop - 1` of a job, whose logits are in the rows from `row` on."""

    job: Job
    start: int
    stop: int
    row: int


class Part(NamedTuple):
    """A read's answer, or for a score the piece of it that starts at `offset`."""

    job: Job
    index: int  # type: ignore[assignment]
    offset: int
    values: torch.Tensor


def answer_size(op: Op, width: int) -> int:
    match op:
        case Row():
            return width
        case Score():
            return op.span
        case Top():
            return 2 * op.k
        case Chosen():
            return len(unpack(op.ids))
        case Draw():
            return 3
    return 0


def normalise(logits: torch.Tensor, width: int, out: torch.Tensor | None = None) -> torch.Tensor:
    """[n, any] logits -> [n, width] float32 logprobs, without padding and with -inf for gaps."""
    logits = logits[:, :width].float()
    if logits.shape[1] < width:
        logits = torch.nn.functional.pad(logits, (0, width - logits.shape[1]), value=-torch.inf)
    return torch.log_softmax(logits, dim=-1, out=out)


def reduce(logprobs: torch.Tensor, spans: Iterable[Span]) -> list[Part]:
    """The parts of answers that these rows hold. Whole rows are views of `logprobs`."""
    parts: list[Part] = []
    draws: list[tuple[Job, int, int, Draw]] = []
    device = logprobs.device
    for job, start, stop, first_row in spans:
        for read in job.reads:
            op = read.op
            low, high = max(start, read.position), min(stop, read.position + op.span)
            if low >= high:
                continue
            row, offset = first_row + low - start, low - read.position
            match op:
                case Row():
                    values = logprobs[row]
                case Score():
                    targets = unpack(op.targets)[offset : offset + high - low, None]
                    rows = logprobs[row : row + high - low]
                    values = rows.gather(1, upload(targets.astype(np.int64), device))[:, 0]
                case Top():
                    best = logprobs[row].topk(op.k)
                    values = torch.cat([best.indices.float(), best.values])
                case Chosen():
                    values = logprobs[row][upload(unpack(op.ids).astype(np.int64), device)]
                case Draw():
                    draws.append((job, read.index, row, op))
                    continue
                case _:
                    values = logprobs.new_empty(0)
            parts.append(Part(job, read.index, offset, values))
    if draws:
        drawn = draw(logprobs, [(row, op) for _, _, row, op in draws])
        parts += [Part(d[0], d[1], 0, values) for d, values in zip(draws, drawn, strict=True)]
    return parts


class Download:
    """Brings tensors to the host: from an accelerator, in one transfer that starts at once."""

    def __init__(self, tensors: Sequence[torch.Tensor], stage: bool | None = None) -> None:
        self._event: torch.Event | None = None
        self._tensors = tensors
        if not tensors:
            return
        device = tensors[0].device
        remote = device.type != "cpu"
        if not (remote if stage is None else stage):
            return
        flat = torch.cat(list(tensors))
        overlap = remote and device.type != "mps"  # MPS has no pinned memory
        host = torch.empty(len(flat), dtype=flat.dtype, device="cpu", pin_memory=overlap)
        host.copy_(flat, non_blocking=overlap)
        if overlap:
            self._event = torch.accelerator.current_stream(device).record_event()
        self._tensors = host.split([len(tensor) for tensor in tensors])

    def wait(self) -> list[Answer]:
        if self._event is not None:
            self._event.synchronize()
        return [tensor.numpy() for tensor in self._tensors]


class Assembly:
    """Joins parts into whole answers, and knows whether any is missing."""

    def __init__(self, jobs: Iterable[Job], width: int) -> None:
        self._sizes = {r.index: answer_size(r.op, width) for job in jobs for r in job.reads}
        self._parts: dict[int, dict[int, Answer]] = {}

    def add(self, index: int, offset: int, values: Answer) -> None:
        self._parts.setdefault(index, {})[offset] = values

    def answer(self, index: int) -> Answer | BackendError:
        """The whole answer, or an error if the engine skipped any of it."""
        parts, size = self._parts.get(index, {}), self._sizes[index]
        if 0 in parts and len(parts[0]) == size:
            return parts[0]
        whole = np.empty(size, dtype=np.float32)
        filled = 0
        for offset, values in sorted(parts.items()):  # a recomputed stretch may overlap
            if offset > filled:
                break
            whole[offset : offset + len(values)] = values
            filled = max(filled, offset + len(values))
        if parts and filled == size:
            return whole
        return BackendError("the engine finished a query without answering it")
