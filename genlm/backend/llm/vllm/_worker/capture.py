"""Takes the answers out of a step's logits. It imports nothing from vLLM."""

import operator
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import ClassVar, NamedTuple

import msgspec
import numpy as np
import torch

from ..._remote.blobs import BlobStore
from ..._remote.shared_rows import SharedRows
from ..._seam.jobs import Piece
from ..._seam.ops import Rows
from ..._seam.reduce import (
    ReadPick,
    Reduction,
    drawn_tokens,
    find_picks,
    guided_draws,
    join_parts,
    normalise,
    put_masks,
)
from ..._seam.transfer import select_rows
from .._messages import Failure, StepPlan, StepResult

_row = operator.attrgetter("row")


class Unread:
    """Answers that the device may still be computing."""

    def __init__(self) -> None:
        self.reductions: list[Reduction] = []
        self.missed: list[int] = []  # the serials of the jobs whose logits never came

    def result(self) -> StepResult:
        """Wait for the device first."""
        parts, nan_jobs = join_parts(self.reductions)
        failures: dict[int, Failure] = dict.fromkeys(self.missed, "not captured")
        failures.update((job.serial, "nan") for job in nan_jobs)
        return StepResult(parts, failures)


class _KeptRows(NamedTuple):
    """A step's rows, which stay on the device for the queries that it has guessed."""

    rows: Rows
    by_request: dict[str | None, int]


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
        self._kept: dict[int, _KeptRows] = {}  # by the number of their step
        self._keep_as: int | None = None  # this step's number, if it has guesses
        GlobalLogprobsCapture.current = self

    def start_publishing(self, width: int, shared: SharedRows | None) -> None:
        self.width = width
        self._shared = shared

    def begin_step(self, plan: StepPlan) -> None:
        """Take in a step's plan, and start on the answers that it wants from kept rows."""
        self.batch, self._captured, self._pieces = (), (), plan.pieces
        self._blobs.apply(plan.blobs)
        overlap, self._keep_as = plan.overlap, None
        if overlap is not None and self.width:
            self.masks = overlap.masks
            self._keep_as = overlap.number if overlap.fed_tokens else None
            for number, pieces in overlap.answered.items():
                self._answer_from_kept(self._kept.get(number), pieces)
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
        rows = self._reduce(logits, self._picks(last_tokens), hidden.detach)
        self._kept[self._keep_as] = _KeptRows(rows, {i: n for n, i in enumerate(request_ids)})

    def publish(
        self,
        logits: torch.Tensor,
        pieces: Sequence[Piece | None],
        hidden: Callable[[], torch.Tensor],
    ) -> None:
        """Normalise the logits, start copying whole rows out, and compute the other ops."""
        # There are no picks in a warm-up, or in prefills that have not reached a wanted position.
        if self.width and (picks := self._picks(pieces)):
            self._reduce(logits, picks, hidden)

    def end_step(self) -> None:
        missed = self._pieces.keys() - self._captured
        self._unread.missed += filter(None, (self._pieces[i].job.serial for i in missed))
        self.hidden = None

    def drawn_tokens(self, read_ids: Iterable[int]) -> torch.Tensor | None:
        """On the device, the tokens of draws that are unread."""
        return drawn_tokens(self._unread.reductions, read_ids)

    def take_unread(self) -> Unread:
        """All that has been published since the last call."""
        with self._lock:
            unread, self._unread = self._unread, Unread()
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

    def _reduce(
        self, logits: torch.Tensor, picks: list[ReadPick], hidden: Callable[[], torch.Tensor]
    ) -> Rows:
        with self._lock:
            rows = Rows(self._normalise_into_buffers(logits, _rows_by_buffer(picks)), hidden)
            if picks:
                self._unread.reductions.append(Reduction(rows, picks, self._shared is not None))
        return rows

    def _answer_from_kept(self, kept: _KeptRows | None, wanted: list[tuple[str, Piece]]) -> None:
        request_ids, pieces = zip(*wanted, strict=True)
        if kept is None:
            self._unread.missed += [piece.job.serial for piece in pieces]
            return
        picks = self._picks(pieces)
        for pick in picks:
            pick.row = kept.by_request[request_ids[pick.row]]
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
