"""Takes the answers out of a step's logits. It imports nothing from vLLM."""

import operator
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import ClassVar, NamedTuple

import msgspec
import numpy as np
import torch

from ..._reduce.ops import Rows
from ..._reduce.reduce import (
    Draws,
    ReadPick,
    Reduction,
    drawn_tokens,
    find_picks,
    guided_draws,
    join_parts,
    normalise,
    put_masks,
)
from ..._reduce.transfer import select_rows
from ..._schedule.jobs import Piece
from ..._wire.blobs import BlobStore
from .._messages import Failure, StepPlan, StepResult
from .._shared_rows import SharedRows

_row = operator.attrgetter("row")


class Unread:
    """Answers that the device may still be computing."""

    def __init__(self) -> None:
        self.reductions: list[Reduction] = []
        self.missed: list[int] = []  # the serials of the jobs whose logits never came

    @property
    def draws(self) -> list[Draws]:
        return [draws for reduction in self.reductions for draws in reduction.draws]

    def result(self) -> StepResult:
        """Wait for the device first."""
        parts, nan_jobs = join_parts(self.reductions)
        failures: dict[int, Failure] = dict.fromkeys(self.missed, "not captured")
        failures.update((job.serial, "nan") for job in nan_jobs)
        return StepResult(parts, failures)


class _KeptRows(NamedTuple):
    """An overlapped step's rows, which stay on the device for the queries that it has guessed."""

    rows: Rows
    by_request: dict[str | None, int]
    pieces: list[Piece | None]  # the last token of each, until the next step has reduced them


class GlobalLogprobsCapture:
    """One log-softmax over the whole batch per step, matched to jobs through the step's plan.

    A subclass for each model runner makes this a `LogitsProcessor` and tells it which request each
    row of logits belongs to.
    """

    current: ClassVar["GlobalLogprobsCapture | None"] = None  # this process's; vLLM builds it

    def __init__(self) -> None:
        self.batch: Sequence[Piece | None] = ()  # of this step, in row order
        self.hidden: torch.Tensor | None = None  # of this step's tokens; the worker sets it
        self.masks: dict[int, bytes] = {}  # of its draws under grammars; the worker sets them
        self.width = 0  # stays 0 on the ranks that do not publish
        self.alone = False  # if so, no other processor reads the logits, so they may be overwritten
        self._shared: SharedRows | None = None
        self._pieces: dict[str, Piece] = {}  # by request id
        self._captured: Sequence[str | None] = ()  # the request ids that this step's logits had
        self._blobs = BlobStore()
        self._lock = threading.Lock()
        self._unread = Unread()
        self._last_draws: list[Draws] = []
        self._kept: dict[int, _KeptRows] = {}  # by the number of their step
        self._keep_as: int | None = None  # this step's number, if it overlaps
        GlobalLogprobsCapture.current = self

    def start_publishing(self, width: int, shared: SharedRows | None) -> None:
        self.width = width
        self._shared = shared

    def begin_step(self, plan: StepPlan) -> None:
        """Take in a step's plan, and start on the answers that come from earlier steps' rows."""
        self.batch, self._captured, self._pieces = (), (), plan.pieces
        self._blobs.apply(plan.blobs)
        overlap, self._keep_as = plan.overlap, None
        if overlap is not None and self.width:
            self.masks, self._keep_as = overlap.masks, overlap.number
            for number, kept in self._kept.items():
                self._answer_from_kept(kept, overlap.answered.get(number, []))
            for number in overlap.answered.keys() - self._kept:
                self._unread.missed += [piece.job.serial for _, piece in overlap.answered[number]]
        self._kept = {n: rows for n, rows in self._kept.items() if n in plan.kept_steps}

    def capture(self, logits: torch.Tensor, request_ids: Sequence[str | None]) -> None:
        """`logits[i]` follows the last token that this step computed for `request_ids[i]`."""
        self._captured = request_ids
        self.batch = [None if i is None else self._pieces.get(i) for i in request_ids]
        last_tokens = [
            p if p is None or p.start == p.end - 1 else Piece(p.job, p.end - 1, p.end)
            for p in self.batch
        ]
        if self._keep_as is None:
            self.publish(logits, last_tokens, self._last_hidden)
            return
        hidden = self._last_hidden().clone()  # the next step may overwrite the runner's
        with self._lock:
            rows = Rows(self._normalise_into_buffers(logits, {}), hidden.detach)
        by_request = {request_id: row for row, request_id in enumerate(request_ids)}
        self._kept[self._keep_as] = _KeptRows(rows, by_request, last_tokens)

    def publish(
        self,
        logits: torch.Tensor,
        pieces: Sequence[Piece | None],
        hidden: Callable[[], torch.Tensor],
    ) -> None:
        """Normalise the logits, start copying whole rows out, and compute the other ops."""
        # There are no picks in a warm-up, or in prefills that have not reached a wanted position.
        if self.width and (picks := self._picks(pieces)):
            with self._lock:
                rows = Rows(self._normalise_into_buffers(logits, _rows_by_buffer(picks)), hidden)
                self._unread.reductions.append(Reduction(rows, picks, self._shared is not None))

    def end_step(self) -> None:
        missed = (self._pieces[i].job for i in self._pieces.keys() - self._captured)
        self._unread.missed += [job.serial for job in missed if job.reads]
        self.hidden = None

    def drawn_tokens(self, read_ids: Iterable[int]) -> torch.Tensor | None:
        """These draws' tokens, on the device. They are unread, or came with the last result."""
        return drawn_tokens(self._unread.draws or self._last_draws, read_ids)

    def take_unread(self) -> Unread:
        """All that has been published since the last call."""
        with self._lock:
            unread, self._unread = self._unread, Unread()
            self._last_draws = unread.draws
        return unread

    def _picks(self, pieces: Iterable[Piece | None]) -> list[ReadPick]:
        """The picks of these pieces, whose ops have their masks and biases back."""
        picks = find_picks(pieces)
        for pick in picks:
            read = pick.read
            if read.mask_id is not None:
                pick.op = msgspec.structs.replace(pick.op, mask=self._blobs[read.mask_id])
            if read.bias_id is not None:
                pick.op = msgspec.structs.replace(pick.op, bias=self._blobs[read.bias_id])
        put_masks(guided_draws(picks), self.masks)
        return picks

    def _answer_from_kept(self, kept: _KeptRows, wanted: list[tuple[str, Piece]]) -> None:
        picks = self._picks(piece for _, piece in wanted)
        for pick in picks:
            pick.row = kept.by_request[wanted[pick.row][0]]
        picks += self._picks(kept.pieces)
        kept.pieces.clear()
        if not picks:
            return
        picks.sort(key=_row)  # consecutive rows need no copy
        with self._lock:
            if self._shared and (rows := _rows_by_buffer(picks)):
                self._shared.write(kept.rows.logprobs, rows)
            self._unread.reductions.append(Reduction(kept.rows, picks, self._shared is not None))

    def _last_hidden(self) -> torch.Tensor:
        assert self.hidden is not None
        ends = np.cumsum([piece.end - piece.start for piece in self.batch if piece])
        return select_rows(self.hidden, (ends - 1).tolist())

    def _normalise_into_buffers(self, logits: torch.Tensor, rows: dict[int, int]) -> torch.Tensor:
        low, count = min(rows, default=0), len(logits)
        if self._shared and logits.is_cpu and rows == {low + row: row for row in range(count)}:
            return normalise(logits, self.width, out=self._shared.tensor(low, count))  # no copy
        fits = logits.dtype == torch.float32 and logits.shape[1] == self.width
        in_place = self.alone and logits.is_cpu and fits  # which spares a CPU's caches
        logprobs = normalise(logits, self.width, out=logits if in_place else None)
        if self._shared and rows:
            self._shared.write(logprobs, rows)
        return logprobs


def _rows_by_buffer(picks: Iterable[ReadPick]) -> dict[int, int]:
    return {pick.read.buffer: pick.row for pick in picks if pick.read.buffer is not None}
