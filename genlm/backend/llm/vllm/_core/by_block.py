"""Reuses whole KV blocks: each job is a request to vLLM's own scheduler."""

import itertools
from typing import NamedTuple

from ..._batch import BASE_MODEL
from ..._schedule.backlog import Backlog
from ..._schedule.jobs import Job, Piece
from ..._tokens import unpack
from .._internals import core
from .._messages import StepPlan
from .mode import Mode, Scheduled


class _StockRequest(NamedTuple):
    id: str
    length: int  # the job's when this was made. A job gets shorter if one of its reads is dropped.
    request: core.Request


class ByBlock(Mode):
    """The fallback `Mode`, for engines on which KV cannot be reused by token."""

    def __init__(self, stock: core.StockScheduler, backlog: Backlog) -> None:
        super().__init__(stock, backlog)
        self._request_ids = map(str, itertools.count())
        self._requests: dict[Job, _StockRequest] = {}  # until a step has taken their last token
        self._jobs: dict[str, Job] = {}  # the same, by request id
        self._begun: set[Job] = set()  # of those, the ones whose requests vLLM is running
        self._salt = 0  # part of vLLM's cache keys, so raising it forgets all KV
        self._new_blocks: list[int] | None = None  # recorded once a job has given NaN
        self._settings = stock.config.scheduler_config
        self._max_chunk = self._settings.long_prefill_token_threshold
        self._evicted_blocks = 0
        stock.on_eviction(self._count_eviction)
        backlog.watch.slack = stock.block_size

    def schedule(self, *args: object, **kwargs: object) -> Scheduled:
        self._follow_backlog()
        self._share_fairly()
        step = self._stock.schedule(*args, **kwargs)
        pieces: dict[str, Piece] = {}
        for request_id, start, end in core.scheduled_ranges(step):
            job = self._jobs[request_id]
            pieces[request_id] = Piece(job, start, end)
            if end == self._requests[job].length:
                self._forget(job)
            else:
                self._begun.add(job)
        fresh = []
        if self._new_blocks:
            fresh, self._new_blocks[:] = self._new_blocks.copy(), []
        return step, StepPlan(fresh), pieces, ([], [])

    def allow_overlap(self, is_allowed: bool) -> None:
        """Do nothing. vLLM's scheduler has no place for a guess."""

    def update(self, step: core.SchedulerOutput, output: core.ModelRunnerOutput) -> core.Outputs:
        return self._stock.update(step, output)

    def clear(self) -> None:
        self._salt += 1

    def discard(self, job: Job) -> None:
        self.clear()
        if self._new_blocks is None:
            self._new_blocks = []
            self._stock.record_new_blocks(self._new_blocks)

    def take_evicted(self) -> int:
        blocks, self._evicted_blocks = self._evicted_blocks, 0
        return blocks * self._stock.block_size // max(self._stock.group_count, 1)

    def lost_blocks(self) -> int:
        return len(self._stock.block_ids) - self._stock.free_blocks

    def _count_eviction(self) -> None:
        self._evicted_blocks += 1

    def _follow_backlog(self) -> None:
        """Abort the requests whose jobs have gone, and add one for each new job."""
        self._abort([job for job in self._requests if job not in self._backlog])
        for job in self._backlog:
            if job not in self._requests:
                self._add_request(job)

    def _abort(self, jobs: list[Job]) -> None:
        self._stock.abort([self._forget(job) for job in jobs])

    def _forget(self, job: Job) -> str:
        """Drop a job from our records, and return the id of its request."""
        request_id = self._requests.pop(job).id
        del self._jobs[request_id]
        self._begun.discard(job)
        return request_id

    def _add_request(self, job: Job) -> None:
        request_id = next(self._request_ids)
        salt = f"genlm-isolated-{request_id}" if job.isolated else f"genlm-{self._salt}"
        self._jobs[request_id], ids = job, unpack(job.tokens.packed()).tolist()
        # A cache hit must end before the first position whose logits are wanted.
        request = self._stock.add(request_id, ids, job.adapter_id, salt, job.first)
        self._requests[job] = _StockRequest(request_id, len(ids), request)

    def _share_fairly(self) -> None:
        """Sort the waiting requests fairly, and have long prefills leave room for short ones."""
        budget = self._stock.max_tokens
        jobs = self._backlog.in_fair_order(self._cost, budget)
        if jobs and jobs[0].hurried and self._is_kept_out(jobs[0], budget):
            prefills = [job for job in jobs if job in self._begun and not job.hurried]
            self._abort(prefills)  # they continue from their last whole block, in the prefix cache
            for job in prefills:
                self._add_request(job)
        costs = {job: job.cost or 0 for job in jobs}
        short = sum(cost for cost in costs.values() if cost <= budget // 4)
        long = [job for job, cost in costs.items() if cost > budget // 4]
        chunk = self._max_chunk
        is_held_up = self._begun or not (jobs and jobs[0].hurried)
        if short and long and is_held_up and self._settings.enable_chunked_prefill:
            running = sum(job in self._begun for job in long)
            chunk = min(chunk or budget, max(budget - short, budget // 4) // max(running, 1) or 1)
        self._stock.limit_prefills(chunk)
        if short or long:
            rank = {job: i for i, job in enumerate(jobs)}
            self._stock.sort_waiting(lambda request_id: rank[self._jobs[request_id]])

    def _is_kept_out(self, job: Job, budget: int) -> bool:
        """Whether running prefills hold the room that a job needs. vLLM serves those first."""
        stock, config = self._stock, self._stock.config
        if not self._begun or job in self._begun or not config.cache_config.enable_prefix_caching:
            return False
        cost = job.cost or 1
        adapters = {each.adapter_id for each in (job, *self._begun)} - {BASE_MODEL}
        blocks = (cost // stock.block_size + 2) * stock.group_count
        return bool(
            cost > budget // 4
            or len(self._begun) >= stock.max_sequences
            or (adapters and len(adapters) > config.lora_config.max_loras)
            or blocks > stock.free_blocks
        )

    def _cost(self, job: Job) -> int:
        cached = job.done or self._stock.cached_tokens(self._requests[job].request)
        return job.length - min(cached, job.first)
