"""What we add to vLLM's scheduler: it takes the caller's messages, and replies as steps end."""

import os
import time
from collections import deque
from collections.abc import Iterable

from ..._batch import Answer, Answers
from ..._schedule.backlog import Backlog, failed_jobs
from ..._schedule.jobs import Piece, jobs_of, only_generate
from ..._schedule.work import StepCounts
from ..._wire import Decoder, encode
from ...errors import BackendError, NonFiniteError
from .._internals import core
from .._internals.kv_layout import KvLayout
from .._messages import KEY, Reply, Report, StepPlan, StepResult, decode_message
from .._mixins import mix
from .._shared_counts import SharedCounts
from .by_block import ByBlock
from .by_token import ByToken
from .mode import Mode
from .readings import Answered, DueReadings, Readings, match, steps_in

_SENDING_SECONDS = 1e-4  # for the core's output thread to take the GIL, and send a reply


class _JobScheduler(core.SchedulerMixin):
    """A mixin for vLLM's scheduler that schedules our jobs in place of vLLM's requests.

    For each step the engine core calls `schedule`, launches the model, may call
    `get_grammar_bitmask`, and then calls `update_from_output`.
    """

    def __init__(self, *args: object, **kwargs: object) -> None:
        super().__init__(*args, **kwargs)
        self._backlog = Backlog()
        self._decoder = Decoder()
        self._client = self._rank = 0
        self._buffers: dict[int, int] = {}  # of the open queries for whole rows, by id
        self._has_message = False  # one has arrived since the last step was scheduled
        self._next_reply = Reply()
        self._logs_steps = False
        # For each running step: its readings, its reply so far, whether to send even an empty one,
        # its counts and its start.
        self._steps_in_flight: deque[tuple[DueReadings, Reply, bool, StepCounts, float]] = deque()
        self._began = 0.0  # when the last step began
        self._launched: dict[str, Piece] = {}  # its pieces, by request id, if it lacks readings
        self._owes_reply = False  # the last step overlapped, and did more than generate
        self._early_requests: list[core.Request] = []  # that have come during a step
        self._unacknowledged: set[str] = set()  # the ids of the requests that carried messages
        self._counts: SharedCounts | None = None
        self._layout = KvLayout(self._genlm_stock)
        config = self._genlm_stock.config
        device = str(config.device_config.device)
        self._readings = Readings(config.model_config.get_vocab_size(), device)
        asked = config.additional_config[KEY]["why_by_block"]
        self._why_by_block: str | None = asked or self._layout.why_by_block()
        self._mode: Mode = (
            ByBlock(self._genlm_stock, self._backlog)
            if self._why_by_block
            else ByToken(self._genlm_stock, self._backlog, self._layout)
        )

    def add_request(self, request: core.Request) -> None:
        """Act on the `Message` that a request carries. The request itself is never run."""
        if self._mode.ahead is not None and self._steps_in_flight:
            # With several workers, vLLM 0.34+ adds requests mid-step. Wait for the guessed tokens.
            self._early_requests.append(request)
            return
        request_id, self._client, payload = core.open_request(request)
        message = decode_message(payload)
        self._rank, self._logs_steps = message.rank, message.logs_steps
        self._unacknowledged.add(request_id)
        self._has_message = True
        self._buffers |= message.buffers
        self._backlog.set_vocabulary(message.vocab, message.tokenizer_facts)
        if message.counts_path and os.path.exists(message.counts_path):
            self._counts = SharedCounts(message.counts_path, create=False)
        if self._mode.ahead and (message.drop or message.clear_kv or message.overlaps is not None):
            self._backlog.add(self._mode.ahead.give_up_hits())
        if message.drop:
            self._fail(self._backlog.drop(message.drop), BackendError("the query was dropped"))
        if message.clear_kv:
            self._mode.clear()
            self._backlog.clear_caches()
        if message.overlaps is not None:
            self._mode.allow_overlap(message.overlaps)
        if message.two_way is not None and isinstance(self._mode, ByToken):
            self._mode.set_two_way([range(*ids) for ids in message.two_way])
        if message.report_id is not None:
            self._next_reply.report_ids.append(message.report_id)
        self._decoder.keep(message.packet)
        batches = list(map(self._decoder.decode, message.packet.batches))
        self._decoder.forget(message.packet)
        ahead = self._mode.ahead
        self._backlog.submit(jobs_of(batches) if ahead is None else ahead.take_batches(batches))

    def get_num_unfinished_requests(self) -> int:
        """Return more than 0 if there is any reason for a step. Otherwise the core sleeps."""
        has_news = self._has_message or self._next_reply.answers or self._backlog.awaits_grammars
        return len(self._backlog) or int(bool(has_news or self._is_overlapping))

    def schedule(self, *args: object, **kwargs: object) -> core.SchedulerOutput:
        if self._backlog.awaits_grammars:
            if not (self._steps_in_flight or self._is_overlapping):
                self._backlog.wait_for_grammars()
            _add_to_reply(self._next_reply, self._backlog.collect())
        if self._mode.ahead is not None and self._mode.ahead.has_postponed:
            time.sleep(_SENDING_SECONDS)
        self._began = time.perf_counter()
        step, plan, pieces, answered = self._mode.schedule(*args, **kwargs)
        if plan.overlap is not None or not pieces:
            self._add_readings(plan, pieces, answered)
        else:  # the launch does not need those, so they are made while the model runs
            self._launched = pieces
        core.attach_plan(step, plan)
        return step

    def get_grammar_bitmask(self, step: core.SchedulerOutput) -> StepPlan | None:
        """Return a launched step's readings, which vLLM hands to the workers' `sample_tokens`."""
        pieces, self._launched = self._launched, {}
        if not pieces:
            return None
        self._add_readings(plan := StepPlan(), pieces, ([], []))
        return plan

    def update_from_output(
        self, step: core.SchedulerOutput, model_output: core.ModelRunnerOutput
    ) -> core.Outputs:
        """Take in a step's answers, retry or fail the jobs that went wrong, and reply."""
        due, reply, must_reply, counts, began = self._steps_in_flight.popleft()
        result = core.take_result(model_output) or StepResult()
        outputs = self._mode.update(step, model_output)
        results, hit_results, missed = match(due, result.answers, self._backlog)
        ended = self._backlog.collect(results)
        for _, answers in hit_results:
            ended.extend(answers)
        self._backlog.answered([hits.batch.caller for hits, _ in hit_results])
        _add_to_reply(reply, ended)
        if (ahead := self._mode.ahead) is not None:
            ahead.take_result(result, results, hit_results, ended.ids)
            if ahead.has_postponed:
                core.go_on_at_once(step)
        if nan_jobs := failed_jobs(results):
            for job in nan_jobs:
                self._mode.discard(job)
            self._fail(self._backlog.after_nan(nan_jobs), NonFiniteError())
        if missed:
            why = "the engine ended a query without answering it: not captured"
            self._fail(self._backlog.fail(missed), BackendError(why))
        if self._counts is not None:
            self._counts.write(self._backlog.work)
        if self._logs_steps and counts.contexts:
            reply.step_line = counts.describe(time.perf_counter() - began)
        if must_reply or reply.answers or reply.step_line or reply.report_ids:
            for query_id in self._buffers.keys() & [*reply.answers.ids, *reply.answers.errors]:
                del self._buffers[query_id]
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
        return self._mode.has_unread or bool(self._mode.ahead and self._mode.ahead.has_postponed)

    def _add_readings(
        self, plan: StepPlan, by_request: dict[str, Piece], answered: Answered
    ) -> None:
        """Say in a step's plan what to read from it, and record that the step is under way."""
        due, pieces = self._readings.add(plan, by_request, answered), list(by_request.values())
        guesses = len(plan.overlap.fed_tokens) if plan.overlap else 0
        counts = self._backlog.advance(pieces, self._mode.take_evicted(), guesses)
        plan.masks, plan.buffers = self._backlog.masks(steps_in(plan)), self._buffers.copy()
        must_reply = not only_generate([piece.job for piece in pieces])
        if plan.overlap is not None:
            must_reply, self._owes_reply = self._owes_reply, must_reply
        self._steps_in_flight.append((due, self._next_reply, must_reply, counts, self._began))
        self._next_reply, self._has_message = Reply(), False

    def _fail(self, ids: Iterable[int], error: Exception) -> None:
        """Fail these queries in the next step's reply, since running steps may write their rows.

        Steps end in order, so by then the caller can safely reuse the queries' row buffers.
        """
        self._next_reply.answers.errors |= dict.fromkeys(ids, error)

    def _report(self) -> Report:
        layout = self._layout
        return Report(
            layout.longest_context(by_token=self._why_by_block is None),
            layout.block_size,
            self._genlm_stock.max_tokens,
            layout.window,
            any(layout.recurrent),
            self._why_by_block,
            self._mode.ahead is not None,
            self._backlog.open_reads,
            self._mode.lost_blocks(),
        )


def _add_to_reply(reply: Reply, ended: Answers[Answer]) -> None:
    reply.answers.extend(ended)  # type: ignore[arg-type]  # `encode` makes bytes of any answer


def __getattr__(name: str) -> type:
    return mix(_JobScheduler, name)
