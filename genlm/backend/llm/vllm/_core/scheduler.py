"""What we add to vLLM's scheduler: it unpacks orders into jobs, and replies when they are done.

Runs in the engine core's process. Steps are planned by our `Planner` where KV can be reused by
token, and otherwise by the scheduler underneath, which reuses whole blocks.
"""

import copy
import dataclasses
import itertools
from collections import deque
from typing import Any

from ..._remote.wire import (
    KEY,
    MASKS_KEY,
    MaskChanges,
    Order,
    Parcel,
    Reply,
    Report,
    Ticket,
    decode_order,
    encode,
)
from ..._seam.engine import Work
from ..._seam.jobs import TOKEN_BYTES, unpack
from .. import _internals
from .._mixins import mix
from .block_tree import BlockTree
from .eligibility import keeps_every_token, why_no_token_reuse
from .planner import Planner


@dataclasses.dataclass(slots=True)
class _OpenOrder:
    order: Order
    carrier: Any  # the request that brought it
    jobs_left: int
    loras: dict[int, Any]
    parcels: list[Parcel] = dataclasses.field(default_factory=list)


class _WaveScheduler:
    # From vLLM's scheduler.
    vllm_config: Any
    kv_cache_config: Any
    kv_cache_manager: Any
    connector: Any
    finished_req_ids: set[str]
    block_size: int
    hash_block_size: int
    max_model_len: int
    max_num_running_reqs: int
    max_num_scheduled_tokens: int

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._stock: Any = super()
        self._orders: dict[int, _OpenOrder] = {}  # by serial
        self._work = Work()
        self._mask_changes: MaskChanges = {}  # not yet passed on to the workers
        self._request_ids = map(str, itertools.count())
        self._params = _internals.SamplingParams(max_tokens=1, temperature=0, detokenize=False)

        self._hasher = _internals.block_hasher(self.vllm_config, self.hash_block_size)
        self._cache_salt = 0
        self._stock_tickets: dict[str, Ticket] = {}  # by request id

        self._no_token_reuse = why_no_token_reuse(self)
        self._planner = None if self._no_token_reuse else self._make_planner()
        self._ending: deque[list[Ticket]] = deque()  # the jobs that each step in flight completes
        self._last_request_ids: set[str] = set()

    def add_request(self, request: Any) -> None:
        order = decode_order(request.sampling_params.extra_args[KEY])
        loras = {i: _internals.lora_request(i, path) for i, path in order.adapter_paths.items()}
        self._orders[order.header.serial] = _OpenOrder(order, request, len(order.jobs), loras)
        self._mask_changes.update(order.masks)
        if order.command == "clear_kv":
            self._cache_salt += 1
            if self._planner is not None:
                self._planner.tree.clear()
        elif order.command == "use_blocks":
            # Sent only during start-up, when the stock scheduler has cached nothing.
            self._planner, self._no_token_reuse = None, "it was turned off"
            self.finished_req_ids |= self._last_request_ids

        tickets = [
            Ticket(j.tokens, j.adapter_id, j.first, j.reads, order.header) for j in order.jobs
        ]
        self._work.tokens_reused += sum(ticket.length for ticket in tickets)
        if self._planner is not None:
            self._planner.add(tickets)
        else:
            for ticket in tickets:
                self._add_stock_request(ticket, loras.get(ticket.adapter_id))

    def get_num_unfinished_requests(self) -> int:
        if self._planner is not None:
            planned = len(self._planner)
        else:
            planned = self._stock.get_num_unfinished_requests()
        return int(planned or any(not order.jobs_left for order in self._orders.values()))

    def schedule(self, *args: Any, **kwargs: Any) -> Any:
        if self._planner is not None:
            step = self._plan_step(self._planner)
        else:
            step = self._stock.schedule(*args, **kwargs)
        if self._mask_changes and step.scheduled_new_reqs:
            step.scheduled_new_reqs[0].sampling_params.extra_args[MASKS_KEY] = self._mask_changes
            self._mask_changes = {}
        self._work.forward_steps += step.total_num_scheduled_tokens > 0
        self._work.tokens_computed += step.total_num_scheduled_tokens
        return step

    def update_from_output(self, step: Any, model_output: Any) -> dict[int, Any]:
        for parcel in model_output.prompt_logprobs_dict.pop(KEY, ()):
            self._orders[parcel.serial].parcels.append(parcel)
        if self._ending:
            outputs, ended = {}, self._ending.popleft()
        else:
            outputs, ended = self._stock.update_from_output(step, model_output), []
            for batch in outputs.values():
                ended += [
                    self._stock_tickets.pop(o.request_id) for o in batch.outputs if o.finished
                ]
                batch.outputs = []
        for ticket in ended:
            self._orders[ticket.header.serial].jobs_left -= 1
        for serial in [s for s, order in self._orders.items() if not order.jobs_left]:
            self._reply(self._orders.pop(serial), outputs)
        return outputs

    def _plan_step(self, planner: Planner) -> Any:
        pieces, copies = planner.plan()
        requests = [
            _internals.new_request_data(
                next(self._request_ids),
                ticket.tokens[: stop * TOKEN_BYTES],
                start,
                block_ids,
                self._params_for(ticket),
                self._orders[ticket.header.serial].loras.get(ticket.adapter_id),
            )
            for ticket, (start, stop, block_ids) in pieces
        ]
        self._ending.append([ticket for ticket, placed in pieces if placed.stop == ticket.length])
        step = _internals.step_output(requests, copies, self._last_request_ids)
        self._last_request_ids = set(step.num_scheduled_tokens)
        return step

    def _add_stock_request(self, ticket: Ticket, lora: Any) -> None:
        params = self._params_for(ticket)
        if self.connector is not None and ticket.first < ticket.length - 1:
            params.skip_reading_prefix_cache = True  # a connector's hit could pass `first`
        request = _internals.Request(
            request_id=next(self._request_ids),
            prompt_token_ids=unpack(ticket.tokens).tolist(),
            sampling_params=params,
            pooling_params=None,
            lora_request=lora,
            cache_salt=f"genlm-{self._cache_salt}",
            block_hasher=self._hasher,
        )
        self._stock_tickets[request.request_id] = ticket
        self._stock.add_request(request)

    def _get_local_prefix_cache_hit(self, request: Any, *args: Any, **kwargs: Any) -> Any:
        """A hit must stop short of the positions whose logits are wanted."""
        ticket = self._stock_tickets[request.request_id]
        head = _internals.truncated(request, ticket.first + 1)
        return self._stock._get_local_prefix_cache_hit(head, *args, **kwargs)

    def _params_for(self, ticket: Ticket) -> Any:
        params = copy.copy(self._params)
        params.extra_args = {KEY: ticket}
        return params

    def _reply(self, done: _OpenOrder, outputs: dict[int, Any]) -> None:
        report = self._report() if done.order.command == "report" else None
        work, self._work = self._work, Work()
        counts = work.forward_steps, work.tokens_computed, work.tokens_reused - work.tokens_computed
        request_id, client = done.carrier.request_id, done.carrier.client_index
        batch = outputs.setdefault(client, _internals.EngineCoreOutputs())
        batch.outputs.append(
            _internals.EngineCoreOutput(
                request_id,
                [0],
                finish_reason=_internals.FinishReason.LENGTH,
                kv_transfer_params={KEY: encode(Reply(done.parcels, counts, report))},
            )
        )
        batch.finished_requests = {request_id, *(batch.finished_requests or ())}

    def _report(self) -> Report:
        usable = self.kv_cache_config.num_blocks - 1  # block 0 is vLLM's padding
        longest = self.max_model_len - 1  # the runner needs room for a sampled token
        if self._planner is not None:
            lost = self._planner.tree.lost_blocks()
        else:
            lost = usable - self.kv_cache_manager.block_pool.get_num_free_blocks()
        if keeps_every_token(self):
            longest = min(longest, usable * self.block_size)
        return Report(longest, self.block_size, self._no_token_reuse, len(self._orders), lost)

    def _make_planner(self) -> Planner:
        lora_config = self.vllm_config.lora_config
        return Planner(
            BlockTree(range(1, self.kv_cache_config.num_blocks), self.block_size),
            self.max_num_running_reqs,
            self.max_num_scheduled_tokens,
            lora_config.max_loras if lora_config else 0,
        )


def __getattr__(name: str) -> type:
    return mix(_WaveScheduler, name)
