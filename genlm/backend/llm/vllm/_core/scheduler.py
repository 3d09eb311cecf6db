"""What we add to vLLM's scheduler: it takes the caller's messages, and replies as steps end."""

import os
from collections import deque
from typing import Any, NamedTuple

from ..._remote.shared_counts import SharedCounts
from ..._seam.backlog import Backlog, Work
from ..._seam.jobs import Job
from ..._seam.ops import Generate
from .. import _internals
from .._messages import (
    KEY,
    Ending,
    MaskChanges,
    Reply,
    Report,
    StepPlan,
    StepResult,
    Ticket,
    decode_message,
    encode,
)
from .._mixins import mix
from .by_block import ByBlock
from .by_token import ByToken
from .kv_layout import KvLayout
from .mode import Mode


class _Step(NamedTuple):
    """What the reply to a step needs. Steps end in order, so what is put off until a later one
    is told only when no earlier one can still write to a slot."""

    jobs: dict[int, Job]  # by serial
    endings: dict[int, Ending]
    report_ids: list[int]
    messages: set[str]  # the ids of the requests that carried them


class _JobScheduler:
    # From vLLM's scheduler, and from `mix`.
    vllm_config: Any
    stock_class: type

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._stock: Any = super()
        self._backlog = Backlog(Work())
        self._client = self._rank = 0
        self._mask_changes: MaskChanges = {}  # not yet passed on to the workers
        self._next_step = _Step({}, {}, [], set())
        self._steps_in_flight: deque[_Step] = deque()
        self._unacknowledged: set[str] = set()  # messages
        self._counts: SharedCounts | None = None
        self._layout = KvLayout(self)
        asked = self.vllm_config.additional_config[KEY]["why_by_block"]
        self._why_by_block: str | None = asked or self._layout.why_by_block(self.stock_class)
        self._mode: Mode = (
            ByBlock(self, self._backlog, self._stock)
            if self._why_by_block
            else ByToken(self, self._backlog, self._layout)
        )

    def add_request(self, request: Any) -> None:
        message = decode_message(request.sampling_params.extra_args[KEY])
        self._client, self._rank = request.client_index, message.rank
        self._next_step.messages.add(request.request_id)
        self._mask_changes.update(message.masks)
        self._backlog.vocab = message.vocab or self._backlog.vocab
        if message.counts_path and os.path.exists(message.counts_path):
            self._counts = SharedCounts(message.counts_path, create=False)
        if message.drop:
            self._end_reads(self._backlog.drop(message.drop), "dropped")
        if message.clear_kv:
            self._mode.clear()
        if message.report_id is not None:
            self._next_step.report_ids.append(message.report_id)
        self._backlog.add(message.jobs)

    def get_num_unfinished_requests(self) -> int:
        return len(self._backlog) or int(any(self._next_step))

    def schedule(self, *args: Any, **kwargs: Any) -> Any:
        step, pieces, blocks_to_zero, next_tokens = self._mode.schedule(*args, **kwargs)
        tickets = {}
        for request_id, (job, start, stop) in pieces.items():
            tickets[request_id] = Ticket(
                b"",
                job.adapter_id,
                job.first,
                job.reads,
                serial=job.serial,
                start=start,
                stop=stop,
                lora=_internals.lora_request(job.adapter_id),
            )
            self._next_step.jobs[job.serial] = job
            self._backlog.advance(job, stop, stop - start)
        self._backlog.work.forward_steps += bool(pieces)
        plan = StepPlan(tickets, self._mask_changes, blocks_to_zero, next_tokens)
        _internals.attach_plan(step, plan)
        self._steps_in_flight.append(self._next_step)
        self._next_step, self._mask_changes = _Step({}, {}, [], set()), {}
        return step

    def update_from_output(self, step: Any, model_output: Any) -> dict[int, Any]:
        ended = self._steps_in_flight.popleft()
        result = _internals.take_result(model_output) or StepResult(
            [], dict.fromkeys(ended.jobs, "not captured")
        )
        outputs = self._mode.update(step, model_output)
        answers = [(i, values.tobytes()) for i, values in self._backlog.collect(result.parts)]
        nan_jobs = {ended.jobs[serial] for serial, why in result.failed.items() if why == "nan"}
        for job in nan_jobs:
            self._mode.discard(job)
        self._end_reads(self._backlog.after_nan(nan_jobs), "nan")
        self._end_reads(self._backlog.fail({ended.jobs[i] for i in result.failed}), "not captured")
        if self._counts is not None:
            self._counts.write(self._backlog.work)
        self._unacknowledged |= ended.messages
        if (
            answers
            or ended.endings
            or ended.report_ids
            or not all(job.only_generates for job in ended.jobs.values())
        ):
            reports = {report_id: self._report() for report_id in ended.report_ids}
            reply = Reply(answers, ended.endings, self._rank, self._backlog.work, reports)
            _internals.set_reply(outputs, self._client, encode(reply), self._unacknowledged)
            self._unacknowledged = set()
        else:
            _internals.clear_outputs(outputs)
        return outputs

    def _get_local_prefix_cache_hit(self, request: Any, *args: Any, **kwargs: Any) -> Any:
        assert isinstance(self._mode, ByBlock)  # no other mode gives vLLM's scheduler a request
        head = self._mode.cacheable_part(request)
        return self._stock._get_local_prefix_cache_hit(head, *args, **kwargs)

    def _end_reads(self, read_ids: list[int], ending: Ending) -> None:
        self._next_step.endings.update(dict.fromkeys(read_ids, ending))

    def _report(self) -> Report:
        layout = self._layout
        return Report(
            layout.longest_context(by_token=self._why_by_block is None),
            layout.block_size,
            layout.window,
            any(layout.recurrent),
            self._why_by_block,
            self._backlog.open_reads,
            self._mode.lost_blocks(),
        )


def __getattr__(name: str) -> type:
    return mix(_JobScheduler, name)
