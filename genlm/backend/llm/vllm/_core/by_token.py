"""Reuses KV token by token: our planner builds each step, and vLLM's scheduler stays empty."""

from collections.abc import Sequence

from ..._schedule.backlog import Backlog
from ..._schedule.engine import max_rows
from ..._schedule.jobs import BASE_MODEL, Job, Piece
from ..._tokens import NO_TOKENS, pack_one
from .._internals import core
from .._internals.common import on_cpu
from .._internals.kv_layout import KvLayout
from .._messages import Overlap, StepPlan
from .ahead import RunAhead
from .block_pool import Copies
from .guess import Guess
from .mode import Mode
from .placement import Placement
from .planner import Limits, Planner
from .recurrent import RecurrentPlanner
from .requests import Requests

_WIDE = 1 << 14  # from here on, a CPU takes longer to copy a row than to start a request
_NOBODYS = Job(NO_TOKENS, BASE_MODEL, 0, [])  # the job of a guess's piece
_PLACEHOLDER = pack_one(0)  # for a guessed token, until the workers put that in


class ByToken(Mode):
    def __init__(self, stock: core.StockScheduler, backlog: Backlog, layout: KvLayout) -> None:
        super().__init__(stock, backlog)
        config = stock.config
        lora_config = config.lora_config
        limits = Limits(
            stock.max_sequences, stock.max_tokens, lora_config.max_loras if lora_config else 0
        )
        ids, size = stock.block_ids, layout.block_size
        self._planner = (
            RecurrentPlanner(ids, size, layout.recurrent, limits)
            if any(layout.recurrent)
            else Planner(ids, size, len(layout.recurrent), limits)
        )
        self._zeroing = stock.needs_zeroed_blocks
        self._max_length = layout.longest_context(by_token=True)
        self._width = config.model_config.get_vocab_size()
        # In a pipeline, vLLM itself has several steps under way, and passes its own tokens on.
        self._is_one_stage = config.parallel_config.pipeline_parallel_size == 1
        self._requests = Requests(self._is_one_stage, on_cpu() and self._width >= _WIDE)
        self._has_unread = False  # the last step's pieces have answers that are still to be read

    def allow_overlap(self, is_allowed: bool) -> None:
        if self.ahead is not None:
            self.ahead.forget()
        self.ahead = None
        if is_allowed and self._is_one_stage:
            limits = self._max_length, max_rows(self._width), self._stock.max_sequences
            self.ahead = RunAhead(self._backlog, self._planner, *limits)

    def schedule(self, *args: object, **kwargs: object) -> tuple[core.SchedulerOutput, StepPlan]:
        if (ahead := self.ahead) is None:
            return self._build(*self._planner.plan(self._backlog))
        answered, guesses = ahead.answer(), ahead.guesses()
        must_read, self._has_unread = self._has_unread or answered, False
        pieces, fresh, copies = (
            self._planner.plan(self._backlog, guesses) if self._backlog or guesses else ([], [], [])
        )
        guesses = [guess for guess in guesses if guess.placement is not None]
        if not (pieces or guesses):  # the runner is left out, so that its requests can continue
            step, plan = core.empty_step([], set()), StepPlan({})
            plan.overlap = Overlap(answered, [], ahead.number)
        elif must_read or guesses or ahead.will_guess_after(pieces):
            step, plan = self._build(pieces, fresh, copies, guesses)
            ids = list(plan.pieces)[len(pieces) :]
            ahead.launched(pieces, dict(zip(ids, guesses, strict=True)))
            fed = [(i, g.job.tokens.length, g.read_id) for i, g in zip(ids, guesses, strict=True)]
            plan.overlap, self._has_unread = Overlap(answered, fed, ahead.number), bool(pieces)
        else:
            step, plan = self._build(pieces, fresh, copies)
            ahead.make_room()
        plan.kept_steps = ahead.kept_steps
        return step, plan

    def update(self, step: core.SchedulerOutput, output: core.ModelRunnerOutput) -> core.Outputs:
        return {}

    def clear(self) -> None:
        if self.ahead is not None:
            self.ahead.forget()
        self._planner.clear()

    def discard(self, job: Job) -> None:
        if self.ahead is not None:
            self.ahead.forget()
        self._planner.discard(job)
        self._zeroing = True

    def take_evicted(self) -> int:
        return self._planner.take_evicted()

    def lost_blocks(self) -> int:
        return self._planner.lost_blocks()

    def _build(
        self,
        pieces: list[Piece[Placement]],
        fresh: list[int],
        copies: Copies,
        guesses: Sequence[Guess] = (),
    ) -> tuple[core.SchedulerOutput, StepPlan]:
        """A step and its plan, which has the pieces of the guesses after the others."""
        guessed = [
            Piece(_NOBODYS, g.job.tokens.length, g.job.tokens.length + 1, g.placement)
            for g in guesses
            if g.placement is not None
        ]
        requests, ended = self._requests.assign(pieces + guessed)
        step = core.empty_step(copies, ended)
        plan = StepPlan({}, fresh if self._zeroing else [])
        for piece, request in zip(pieces, requests, strict=False):
            job, start, end, placement = plan.pieces[request.id] = piece
            if request.added:
                core.extend_request(step, request.id, start, request.added, request.new_blocks)
                plan.next_tokens.append((request.id, start, job.tokens.last))
            else:
                tokens, tables = job.tokens.slice(0, end), placement.tables()
                core.add_request(step, request.id, tokens, start, tables, job.adapter_id)
        for guess, piece, request in zip(guesses, guessed, requests[len(pieces) :], strict=True):
            _, start, end, placement = piece
            plan.pieces[request.id] = Piece(_NOBODYS, start, end)
            if request.added:
                core.extend_request(step, request.id, start, request.added, request.new_blocks)
            else:
                job, tables = guess.job, placement.tables()
                tokens = b"".join((job.tokens.prefix, job.tokens.suffix, _PLACEHOLDER))
                core.add_request(step, request.id, tokens, start, tables, job.adapter_id)
        return step, plan
