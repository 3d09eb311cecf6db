"""Reuses KV token by token: our planner builds each step, and vLLM's scheduler stays empty."""

import operator
from collections.abc import Sequence

from ..._reduce.ops import Row
from ..._schedule.backlog import Backlog
from ..._schedule.engine import max_rows
from ..._schedule.jobs import Job, Piece, op_types
from ..._tokens import TOKEN_BYTES, last_tokens
from .._internals import core
from .._internals.common import on_cpu
from .._internals.kv_layout import KvLayout
from .._messages import Overlap, StepPlan
from .ahead import RunAhead
from .block_pool import Copies
from .guess import Guess
from .mode import Mode, Scheduled
from .placement import Placement
from .planner import Limits, Planner
from .recurrent import RecurrentPlanner
from .requests import Requests

_WIDE = 1 << 14  # at this width, a CPU takes longer to copy a row than to start a request

_job, _start, _piece_placement = map(operator.itemgetter, [0, 1, 3])
_guessed_position, _placement = map(operator.attrgetter, ["tokens.length", "placement"])
_request_id = operator.attrgetter("request_id")


class ByToken(Mode):
    """The usual `Mode`. It turns the planner's pieces and guesses into a step in vLLM's form."""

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
        self._requests = Requests(may_continue=self._is_one_stage)
        self._copies_slowly = on_cpu() and self._width >= _WIDE

    def allow_overlap(self, is_allowed: bool) -> None:
        if self.ahead is not None:
            self.ahead.forget()
        self.ahead = None
        if is_allowed and self._is_one_stage:
            limits = self._max_length, max_rows(self._width), self._stock.max_sequences
            self.ahead = RunAhead(self._backlog, self._planner, *limits)

    def set_two_way(self, ids: list[range]) -> None:
        self._planner.two_way.ids = ids

    def schedule(self, *args: object, **kwargs: object) -> Scheduled:
        if (ahead := self.ahead) is None:
            return *self._build(*self._planner.plan(self._backlog)), ([], [])
        answered = ahead.answer()
        guesses = ahead.guesses(answered[1])
        must_read, self.has_unread = self.has_unread or any(answered), False
        pieces, fresh, copies = (
            self._planner.plan(self._backlog, guesses) if self._backlog or guesses else ([], [], [])
        )
        guesses = [guess for guess in guesses if guess.placement is not None]
        if not (pieces or guesses):  # the runner is left out, so that its requests can continue
            plan = StepPlan(overlap=Overlap([], ahead.number), kept_steps=ahead.kept_steps)
            return core.empty_step([], set()), plan, {}, answered
        step, plan, by_request = self._build(pieces, fresh, copies, guesses)
        if must_read or guesses or ahead.will_guess_after(pieces):
            ahead.launched(pieces, guesses)
            fed = [(g.request_id, g.tokens.length, g.query_id) for g in guesses]
            plan.overlap, self.has_unread = Overlap(fed, ahead.number), bool(pieces)
        else:
            ahead.count_step()
        plan.kept_steps = ahead.kept_steps
        return step, plan, by_request, answered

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
    ) -> tuple[core.SchedulerOutput, StepPlan, dict[str, Piece]]:
        """Return vLLM's step, our plan and the pieces by request id. Set guesses' request ids."""
        placements = [*map(_piece_placement, pieces), *map(_placement, guesses)]
        in_order = self._copies_slowly and Row in op_types(map(_job, pieces))
        step = core.empty_step(copies, self._requests.assign(placements, in_order))
        works: list[Job | Guess] = [*map(_job, pieces), *guesses]
        starts = [*map(_start, pieces), *map(_guessed_position, guesses)]
        continued = []
        for index, (start, placement) in enumerate(zip(starts, placements, strict=True)):
            if placement.added:
                gained = None if placement.last is placement.parent.last else placement.gained()
                continued.append((placement.request_id, start, placement.added, gained))
            else:  # the workers put a guessed token in place of the 0
                work, end = works[index], pieces[index].end if index < len(pieces) else start + 1
                tokens = work.tokens.slice(0, end).ljust(end * TOKEN_BYTES, b"\0")
                tables = placement.tables()
                core.add_request(step, placement.request_id, tokens, start, tables, work.adapter_id)
        core.extend_requests(step, continued)
        request_ids = list(map(_request_id, placements))
        for guess, request_id in zip(guesses, request_ids[len(pieces) :], strict=True):
            guess.request_id = request_id
        next_tokens = last_tokens([job.tokens for job, _, _, kv in pieces if kv.added])
        plan = StepPlan(fresh if self._zeroing else [], next_tokens)
        return step, plan, dict(zip(request_ids, pieces, strict=False))
