"""What we add to vLLM's scheduler: it takes the caller's messages, and replies as steps end."""

import os
import time
from collections import deque
from collections.abc import Collection, Iterable

import msgspec

from ..._reduce.reduce import find_picks, guided_draws
from ..._schedule.backlog import Backlog, Ended
from ..._schedule.jobs import Job, Piece
from ..._schedule.work import StepCounts
from ..._tokens import NO_TOKENS
from ..._wire.blobs import BlobChanges, BlobStore
from ..._wire.prefixes import PrefixStore
from .._internals import core
from .._internals.kv_layout import KvLayout
from .._messages import (
    KEY,
    Failure,
    Overlap,
    Reply,
    Report,
    StepMasks,
    StepResult,
    decode_message,
    encode,
)
from .._mixins import mix
from .._shared_counts import SharedCounts
from .by_block import ByBlock
from .by_token import ByToken
from .mode import Mode

_SENDING_SECONDS = 1e-4  # for the core's output thread to take the GIL, and send a reply


class _JobScheduler(core.SchedulerMixin):
    """Its public methods override those of vLLM's scheduler, and the engine core calls them."""

    def __init__(self, *args: object, **kwargs: object) -> None:
        super().__init__(*args, **kwargs)
        self._backlog = Backlog()
        self._prefixes = PrefixStore()
        self._client = self._rank = 0
        self._blobs = BlobStore()
        self._blob_changes: BlobChanges = {}  # not yet passed on to the workers
        self._has_message = False  # one has arrived since the last step was scheduled
        self._next_reply = Reply()
        self._logs_steps = False
        # For each running step: the jobs of its result by serial, its reply so far, its counts and
        # its start.
        self._steps_in_flight: deque[tuple[dict[int, Job], Reply, StepCounts, float]] = deque()
        # Of an overlapped step, for the next: its jobs, and the reads that will then need a mask.
        self._unread: dict[int, Job] = {}
        self._unmasked: list[int] = []
        self._early_requests: list[core.Request] = []  # that have come during a step
        self._unacknowledged: set[str] = set()  # the ids of the requests that carried messages
        self._counts: SharedCounts | None = None
        self._layout = KvLayout(self._genlm_stock)
        asked = self._genlm_stock.config.additional_config[KEY]["why_by_block"]
        self._why_by_block: str | None = asked or self._layout.why_by_block()
        self._mode: Mode = (
            ByBlock(self._genlm_stock, self._backlog)
            if self._why_by_block
            else ByToken(self._genlm_stock, self._backlog, self._layout)
        )

    def add_request(self, request: core.Request) -> None:
        if self._mode.ahead is not None and self._steps_in_flight:
            # From 0.34 that happens with several workers. The step's guesses must be known first.
            self._early_requests.append(request)
            return
        request_id, self._client, payload = core.open_request(request)
        message = decode_message(payload)
        self._rank, self._logs_steps = message.rank, message.logs_steps
        self._unacknowledged.add(request_id)
        self._has_message = True
        self._blobs.apply(message.blobs)
        self._blob_changes.update(message.blobs)
        self._backlog.set_vocabulary(message.vocab, message.tokenizer_facts)
        if message.counts_path and os.path.exists(message.counts_path):
            self._counts = SharedCounts(message.counts_path, create=False)
        if message.drop:
            self._fail_reads(self._backlog.drop(message.drop), "dropped")
        if message.clear_kv:
            self._mode.clear()
            self._backlog.clear_caches()
        if message.overlaps is not None:
            self._mode.allow_overlap(message.overlaps)
        if message.report_id is not None:
            self._next_reply.report_ids.append(message.report_id)
        self._prefixes.restore_prefixes(message.jobs, message.prefixes)
        self._restore_grammars(message.jobs)
        if self._mode.ahead is not None:
            self._mode.ahead.take_jobs(message.jobs)
        self._backlog.submit(message.jobs)

    def get_num_unfinished_requests(self) -> int:
        has_news = self._has_message or self._next_reply.failures or self._backlog.awaits_grammars
        return len(self._backlog) or int(bool(has_news or self._is_overlapping))

    def schedule(self, *args: object, **kwargs: object) -> core.SchedulerOutput:
        if self._backlog.awaits_grammars:
            if not (self._steps_in_flight or self._is_overlapping):
                self._backlog.wait_for_grammars()
            _add_to_reply(self._next_reply, self._backlog.collect())
        if self._mode.ahead is not None and self._mode.ahead.has_postponed:
            time.sleep(_SENDING_SECONDS)
        began = time.perf_counter()
        step, plan = self._mode.schedule(*args, **kwargs)
        jobs, pieces = {}, []
        for request_id, piece in plan.pieces.items():
            if (job := piece.job).serial:  # or else it is a guess
                jobs[job.serial] = job
                pieces.append(piece)
                plan.pieces[request_id] = _for_workers(piece, job.first)
        guesses = len(plan.pieces) - len(pieces)
        counts = self._backlog.advance(pieces, self._mode.take_evicted(), guesses)
        if plan.overlap is not None:
            jobs = self._complete_overlap(plan.overlap, plan.pieces.values(), jobs)
        plan.blobs, self._blob_changes = self._blob_changes, {}
        core.attach_plan(step, plan)
        self._steps_in_flight.append((jobs, self._next_reply, counts, began))
        self._next_reply, self._has_message = Reply(), False
        return step

    def get_grammar_bitmask(self, step: core.SchedulerOutput) -> StepMasks | None:
        """The masks for a step that has been launched. The workers' `sample_tokens` gets them."""
        plan = core.plan_of(step)
        draws = self._guided_draws(plan.pieces.values()) if plan.overlap is None else []
        return StepMasks(self._backlog.masks(draws)) if draws else None

    def update_from_output(
        self, step: core.SchedulerOutput, model_output: core.ModelRunnerOutput
    ) -> core.Outputs:
        jobs, reply, counts, began = self._steps_in_flight.popleft()
        result = core.take_result(model_output) or StepResult(
            [], dict.fromkeys(jobs, "not captured")
        )
        outputs = self._mode.update(step, model_output)
        ended = self._backlog.collect(result.parts)
        _add_to_reply(reply, ended)
        if (ahead := self._mode.ahead) is not None:
            ahead.take_result(result)
            if ahead.has_postponed:
                core.go_on_at_once(step)
            ahead.note_answers(jobs.values(), result.parts, {read_id for read_id, _ in ended})
        nan_jobs = {jobs[serial] for serial, why in result.failures.items() if why == "nan"}
        for job in nan_jobs:
            self._mode.discard(job)
        self._fail_reads(self._backlog.after_nan(nan_jobs), "nan")
        self._fail_reads(self._backlog.fail({jobs[i] for i in result.failures}), "not captured")
        if self._counts is not None:
            self._counts.write(self._backlog.work)
        if self._logs_steps and counts.contexts:
            reply.step_line = counts.describe(time.perf_counter() - began)
        if (
            reply.answers
            or reply.step_line
            or reply.failures
            or reply.refusals
            or reply.report_ids
            or not all(job.only_generates for job in jobs.values())
        ):
            reply.rank, reply.work = self._rank, self._backlog.work
            reply.report = self._report() if reply.report_ids else None
            core.set_reply(outputs, self._client, encode(reply), self._unacknowledged)
            self._unacknowledged = set()
        else:
            core.clear_outputs(outputs)
        early, self._early_requests = self._early_requests, []
        for request in early:
            self.add_request(request)
        return outputs

    @property
    def _is_overlapping(self) -> bool:
        """Whether another step must follow, to read answers or to launch guesses."""
        return bool(self._unread or (self._mode.ahead and self._mode.ahead.has_postponed))

    def _complete_overlap(
        self, overlap: Overlap, pieces: Collection[Piece], jobs: dict[int, Job]
    ) -> dict[int, Job]:
        """Add its masks to an overlap, and return the jobs that the step's result will be about.

        `pieces` and `jobs` are the step's own. Each piece's last row is reduced in the next step,
        and any earlier rows in this one.
        """
        answered, self._unread = self._unread, jobs
        draws = self._unmasked + self._guided_draws(
            Piece(p.job, p.start, p.end - 1) for p in pieces
        )
        self._unmasked = self._guided_draws(Piece(p.job, p.end - 1, p.end) for p in pieces)
        for rows in overlap.answered.values():
            answered.update((piece.job.serial, piece.job) for _, piece in rows)
            rows[:] = [(i, _for_workers(piece, piece.start)) for i, piece in rows]
            draws += self._guided_draws(piece for _, piece in rows)
        overlap.masks = self._backlog.masks(draws) if draws else {}
        return answered

    def _guided_draws(self, pieces: Iterable[Piece]) -> list[int]:
        """The ids of the reads that draw under a grammar from these pieces' rows."""
        picks = guided_draws(find_picks(pieces)) if self._backlog.has_grammars else []
        return [pick.read.id for pick in picks]

    def _restore_grammars(self, jobs: list[Job]) -> None:
        """Give generations their grammars back, and the masks that those are combined with."""
        for job in jobs:
            for read in job.reads:
                if read.grammar_id is not None:
                    grammar, mask = self._blobs[read.grammar_id], self._blobs.find(read.mask_id)
                    read.op = msgspec.structs.replace(read.op, grammar=grammar, mask=mask)

    def _fail_reads(self, read_ids: list[int], failure: Failure) -> None:
        """Report these reads with the next step, since earlier ones may still write their rows.

        Steps end in order, so by then the caller can safely reuse the reads' row buffers.
        """
        self._next_reply.failures.update(dict.fromkeys(read_ids, failure))

    def _report(self) -> Report:
        layout = self._layout
        return Report(
            layout.longest_context(by_token=self._why_by_block is None),
            layout.block_size,
            layout.window,
            any(layout.recurrent),
            self._why_by_block,
            self._mode.ahead is not None,
            self._backlog.open_reads,
            self._mode.lost_blocks(),
        )


def _for_workers(piece: Piece, first: int) -> Piece:
    """A piece without its tokens and blocks, which its job's later progress leaves alone."""
    job, start, end, _ = piece
    return Piece(Job(NO_TOKENS, job.adapter_id, first, job.reads, serial=job.serial), start, end)


def _add_to_reply(reply: Reply, ended: Iterable[Ended]) -> None:
    for read_id, outcome in ended:
        if isinstance(outcome, ValueError):
            reply.refusals[read_id] = str(outcome)
        else:
            reply.answers.append((read_id, outcome.tobytes()))


def __getattr__(name: str) -> type:
    return mix(_JobScheduler, name)
