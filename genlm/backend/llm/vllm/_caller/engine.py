"""The `Engine` of the vLLM backend. It runs on the thread of `AsyncLLM`'s event loop."""

import asyncio
import contextlib
import functools
import multiprocessing.util
from collections import defaultdict
from collections.abc import Callable, Collection, Coroutine, Iterator, Mapping, Sequence
from itertools import compress, repeat
from typing import TYPE_CHECKING, Any, cast

import numpy as np
import torch
from numpy.typing import NDArray

from ..._batch import Answer, Answers
from ..._checkpoints.positions import context_limit
from ..._checkpoints.special_tokens import end_ids, placeholder_ids
from ..._inputs import Input
from ..._reduce.ops import Generate, Row
from ..._schedule.engine import (
    SPARE_PLACES,
    AnyBatch,
    Engine,
    ModelInfo,
    SavedAdapter,
    Waiter,
    max_rows,
)
from ..._schedule.work import Work
from ..._tokens import Tokens, in_order
from ..._wire import Encoder, encode
from ...errors import NonFiniteError
from .._messages import Message, Report, decode_reply
from .._shared_counts import SharedCounts
from .._shared_rows import SharedRows
from .._tensor_pieces import cut_into_messages
from .adapters import check_room, check_verdicts, prepare_adapter
from .inputs import InputLoader
from .launch import Launch
from .links import Note
from .routing import Router

if TYPE_CHECKING:
    from vllm.config import VllmConfig


def _kv_option(config: "VllmConfig") -> str:
    is_in_bytes = config.cache_config.kv_cache_memory_bytes is not None
    return f"{'kv_cache_memory_bytes' if is_in_bytes else 'gpu_memory_utilization'} in engine_opts"


class VllmEngine(Engine):
    """Sends batches to vLLM's engine cores, and passes their replies to the queue.

    All the batches for a core travel in one vLLM request, which spares vLLM's front end hundreds.
    """

    def __init__(self, launch: Launch, width: int) -> None:
        super().__init__()
        self.launch = launch
        self.thread = launch.thread
        self.shared: SharedRows | None = None
        self._config = config = launch.llm.vllm_config
        self._width = width
        self._ranks = range(config.parallel_config.data_parallel_size)
        self._router = Router(len(self._ranks))
        self._encoders = [Encoder() for _ in self._ranks]
        self._counts = [SharedCounts(self._counts_path(rank), create=True) for rank in self._ranks]
        self._uncounted = np.zeros(1, np.int64)  # the work of starting up
        self._has_started = False
        self._sent: set[int] = set()  # the ids of the queries that the engine cores have
        self._buffers: dict[int, int] = {}  # by query id: the shared buffer for its whole row
        self._report_waiters: dict[int, Waiter[Report]] = {}
        self._has_vocab: set[int] = set()  # ranks
        self._has_facts: set[int] = set()
        self._adapter_ids: set[int] = set()  # of those that the workers hold
        self.inputs = InputLoader(self, width)
        self._two_way: set[range] = set()  # the ids of images whose positions see each other
        self._max_lent = 0  # how many row buffers may be lent at once
        self._in_first_step = False  # since the engine was last idle
        self._timer: asyncio.TimerHandle | None = None
        self._tasks: set[asyncio.Task[object]] = set()
        launch.on_stop = lambda: self.die("the engine's event loop has stopped", None)
        launch.further_hosts.on_failure = lambda: self.post(self._on_death)
        # At exit multiprocessing waits for its children for ever. This runs just before that.
        self._at_exit = multiprocessing.util.Finalize(None, self.close, exitpriority=10)

    def connect(
        self, shared_memory: bool, cached_rows: int | None, device: torch.device | None
    ) -> None:
        """Start listening for replies, and give the workers shared memory for whole rows.

        If there is room for extra buffers, finished rows are *lent*: used in place, not copied.
        They go to a row cache of `cached_rows` rows, or to callers that upload them to `device`.
        """
        if self.launch.further_hosts.failure is not None:
            self._on_death()
        self.call(lambda: self.launch.llm.listen(self._on_reply, self._on_death))
        if shared_memory:
            self._create_buffers(cached_rows, device)
        shared = self.shared
        try:
            path, count = (shared.path, len(shared.rows)) if shared else (None, 0)
            self.on_workers("genlm_connect", self._width, path, count)
        finally:
            if shared is not None:
                shared.unlink()
        reports = self.reports()
        self.report = reports[0]
        model, why = self._config.model_config, self.report.why_by_block
        text = model.hf_text_config
        by_block = "block" if self._config.cache_config.enable_prefix_caching else "none"
        size = getattr(text, "word_embed_proj_dim", None) or model.get_hidden_size()
        self._info = ModelInfo(
            "vllm",
            max_context_length=min(report.max_context_length for report in reports),
            model_length=context_limit(text),
            num_embeddings=model.get_vocab_size(),
            name=model.served_model_name,
            dtype=str(model.dtype).removeprefix("torch."),
            device=str(self._config.device_config.device),
            end_ids=end_ids(model.try_get_generation_config(), text),
            hidden_size=size,
            kv_reuse=by_block if why else "token+snapshot" if self.report.recurrent else "token",
            why_slower=why,
            kv_option=_kv_option(self._config),
            placeholder_ids=placeholder_ids(model.hf_config),
            embedding_size=size,
        )

    @property
    def info(self) -> ModelInfo:
        return self._info

    def count_work(self) -> Work:
        return Work(*(self._total_work() - self._uncounted).tolist())

    def mark_started(self) -> None:
        """Note that the start-up check has passed. Its work is left out of the counts."""
        self._uncounted, self._has_started = self._total_work(), True

    def post(self, task: Callable[[], object]) -> None:
        super().post(task)
        with contextlib.suppress(RuntimeError):  # the loop has closed
            self.launch.loop.call_soon_threadsafe(self._on_posted)

    def each_rank(self) -> Iterator[int]:
        """Yield each data-parallel rank, and meanwhile route all queries to it. For start-up."""
        for rank in self._ranks:
            self._router.only = rank
            yield rank
        self._router.only = None

    def on_workers(self, method: str, *args: object) -> list[Any]:
        """Call a method of every worker, and wait for the results."""

        async def call(waiter: Waiter[list[Any]]) -> None:
            waiter.succeed(await self.launch.llm.call_all_workers(method, args))

        return self.block(lambda waiter: self._spawn(call(waiter)))

    def send_tensors(self, transfer: int, tensors: Mapping[str, torch.Tensor]) -> None:
        """Leave tensors in every worker's inbox, under the transfer's id."""
        for message in cut_into_messages(tensors):
            self.on_workers("genlm_receive", transfer, message)

    def reports(self) -> list[Report]:
        """Ask each engine core for a `Report`, and wait for them all."""

        def ask(waiter: Waiter[Report], rank: int) -> None:
            report_id = next(self.ids)
            self._report_waiters[report_id] = waiter
            self._send(rank, Message(report_id=report_id, counts_path=self._counts_path(rank)))

        return [self.block(functools.partial(ask, rank=rank)) for rank in self._ranks]

    def allow_overlap(self, is_allowed: bool) -> bool:
        """Let an idle engine overlap its steps, or stop that. Returns whether it now does."""
        self.reports()  # the step that gives these also reads what cancelled calls have left
        for rank in self._ranks:
            self.call(functools.partial(self._send, rank, Message(overlaps=is_allowed)))
        self.report = self.reports()[0]
        return self.report.overlaps

    def audit(self) -> None:
        assert all(not (report.open_reads or report.lost_blocks) for report in self.reports())
        assert not self.call(lambda: self._sent or (self.shared and self.shared.taken))

    def load_adapter(self, adapter_id: int, saved: SavedAdapter) -> None:
        config, tensors = prepare_adapter(saved, self._config)

        def reserve_slot() -> None:
            check_room(self._config, len(self._adapter_ids))
            self._adapter_ids.add(adapter_id)

        try:
            self.call(reserve_slot)
            self.send_tensors(adapter_id, tensors)
            check_verdicts(self.on_workers("genlm_add_adapter", adapter_id, config))
        except (ValueError, OSError, KeyboardInterrupt):
            self.post(lambda: self.unload_adapter(adapter_id))
            raise

    def load_inputs(self, inputs: Sequence[Input]) -> None:
        if inputs:
            self.inputs.load(inputs)

    @property
    def accepts_batches(self) -> bool:
        # Hold new queries until an idle engine's first step replies, so that they go as one batch.
        return not self._in_first_step

    def submit(self, batches: list[AnyBatch]) -> None:
        was_idle, generates = not self._sent, False
        for rank, share in self._router.assign(batches).items():
            message = Message(self._encoders[rank].encode(share), self._take_buffers(share))
            generations = {op for batch in share for op in batch.ops if type(op) is Generate}
            generates |= bool(generations)
            self._add_vocabulary(message, rank, generations)
            self._send(rank, message)
        self._sent.update(*[batch.ids for batch in batches])
        # A generation's steps send no reply, so nothing would clear this flag.
        self._in_first_step = was_idle and not generates

    def drop(self, ids: Collection[int]) -> None:
        by_rank = defaultdict(list)
        for query_id in self._sent.intersection(ids):
            by_rank[self._router.engine_of(query_id)].append(query_id)
        for rank, share in by_rank.items():
            self._send(rank, Message(drop=share))

    def clear_kv(self) -> None:
        for rank in self._ranks:
            self._send(rank, Message(clear_kv=True))

    def unload_adapter(self, adapter_id: int) -> None:
        self._adapter_ids.discard(adapter_id)
        for rank in self._ranks:
            self._send(rank, Message())  # it cancels any postponed guess under this adapter
        self._spawn(self.launch.llm.call_all_workers("genlm_remove_adapter", (adapter_id,)))

    def add_two_way(self, ids: Collection[range]) -> None:
        """Tell the engine cores of all the two-way inputs, which now include these."""
        self._two_way.update(ids)
        for rank in self._ranks:
            self._send(rank, Message(two_way=[(ids.start, ids.stop) for ids in self._two_way]))

    def unload_input(self, ids: range) -> None:
        self._two_way.discard(ids)
        self.add_two_way([])  # any message cancels postponed guesses, which may use this input
        self._spawn(self.launch.llm.call_all_workers("genlm_on_inputs", ("remove", ids.start)))

    def _release(self) -> None:
        self._at_exit.cancel()
        self.launch.close()
        self.shared = self.client = None

    def _take_buffers(self, batches: list[AnyBatch]) -> dict[int, int]:
        """Reserve a buffer for each whole row, by query id, in the order of the step's rows."""
        ids: list[int] = []
        adapter_ids: list[int] = []
        contexts: list[Tokens] = []
        for batch in batches if self.shared is not None else ():
            is_row = [type(op) is Row for op in batch.ops]
            ids += compress(batch.ids, is_row)
            contexts += compress(batch.contexts, is_row)
            adapter_ids += [batch.adapter_id] * sum(is_row)
        if self.shared is None or not ids:
            return {}
        ordered = map(ids.__getitem__, in_order(adapter_ids, contexts))
        buffers = dict(zip(ordered, self.shared.take(len(ids)), strict=False))
        self._buffers |= buffers
        return buffers

    def _add_vocabulary(self, message: Message, rank: int, ops: Collection[Generate]) -> None:
        """Add what an engine core lacks for these generations' stop strings and grammars."""
        has_grammar = any(op.grammar for op in ops)
        if has_grammar and rank not in self._has_facts:
            self._has_facts.add(rank)
            message.tokenizer_facts = self.tokenizer_facts
        if rank not in self._has_vocab and (has_grammar or any(op.stop_strings for op in ops)):
            self._has_vocab.add(rank)
            message.vocab = [bytes(token) for token in self.vocab]

    def _create_buffers(self, cached_rows: int | None, device: torch.device | None) -> None:
        in_flight = max_rows(self._width) + SPARE_PLACES
        # Each choice has the buffers to add for lending, and how many may be lent at once.
        if device is not None:  # a slow caller must not hold those that the next step needs
            spares = (cached_rows or 0) + in_flight, cached_rows or 0
            choices = [(spare, spare) for spare in spares]
        else:  # the cache gives one back for each that it takes
            choices = [] if cached_rows is None else [(cached_rows, cached_rows + in_flight)]
        for spare, max_lent in [*choices, (0, 0)]:
            if (shared := SharedRows.create(in_flight + spare, self._width)) is not None:
                self.shared, self._max_lent = shared, max_lent
                if device is not None and max_lent:
                    shared.pin(device)
                return

    def _counts_path(self, rank: int) -> str:
        return str(self.launch.scratch / f"counts-{rank}")

    def _total_work(self) -> NDArray[np.int64]:
        return np.sum([counts.read() for counts in self._counts], axis=0)

    def _send(self, rank: int, message: Message) -> None:
        message.rank, message.logs_steps = rank, self._logs_steps
        target = rank if len(self._ranks) > 1 else None
        self._spawn(self.launch.llm.send(f"{next(self.ids)}", encode(message), target))

    def _spawn(self, coroutine: Coroutine[None, None, object]) -> None:
        """Run a coroutine. Tasks start in order, so messages reach the core in order."""
        task = self.launch.loop.create_task(coroutine)
        self._tasks.add(task)
        task.add_done_callback(self._on_task_done)

    def _on_task_done(self, task: asyncio.Task[object]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()) is not None:
            self._on_death(error)

    def _on_death(self, error: BaseException | None = None) -> None:
        """Fail all calls. vLLM gets only valid input, so any error means that it is broken."""
        if self.failure is None:
            ours = error is not None and not self.launch.llm.errored
            cause = self.launch.cause() or (repr(error) if ours else "its process was killed")
            self.die(message := f"the vLLM engine has died ({cause})", error)
            if self._has_started:  # until then, the further hosts may be asked to start again
                self.launch.further_hosts.close(Note("end", message))

    def _on_posted(self) -> None:
        if not self._inbox.empty():
            self._serve()

    def _on_reply(self, payload: bytes) -> None:
        self._serve(payload)

    def _serve(self, reply: bytes | None = None) -> None:
        """Handle a reply, if any, and the posted tasks. Set a timer if the queue asks for one."""
        if self._timer is not None:
            self._timer.cancel()
        if self.failure is not None:
            return
        try:
            if reply is not None:
                self._take_reply(reply)
            delay = self._run_inbox()
        except BaseException as error:  # noqa: BLE001 - raised again in every caller
            self._on_death(error)
            return
        if delay is not None:
            self._timer = self.launch.loop.call_later(max(delay, 0.001), self._serve)

    def _take_reply(self, payload: bytes) -> None:
        reply = decode_reply(payload)
        counts = self._counts[reply.rank]
        before, counts.replied = counts.replied, reply.work
        if self._has_started:
            self.shortages += reply.work.shortages - before.shortages
            if reply.step_line:
                self._log_step(f"vLLM engine {reply.rank}, {reply.step_line}")
        answers = cast(Answers[Answer], reply.answers)
        ended = [*answers.ids, *answers.errors]
        self._sent.difference_update(ended)
        self._router.release(ended)
        if self._buffers and self.shared is not None:
            self._take_rows(answers, self.shared)
        for query_id, error in answers.errors.items():
            if isinstance(error, NonFiniteError):
                answers.errors[query_id] = self._non_finite()
        if answers or reply.work != before:
            self._in_first_step = False
            if self.client is not None:
                self.client.receive(answers)
        if reply.report is not None:
            for report_id in reply.report_ids:
                self._report_waiters.pop(report_id).succeed(reply.report)

    def _take_rows(self, answers: Answers[Answer], shared: SharedRows) -> None:
        """Put the rows from shared memory in their answers, and give up those queries' buffers."""
        spent = [self._buffers.pop(i) for i in answers.errors if i in self._buffers]
        places = {}
        for index, buffer in enumerate(map(self._buffers.pop, answers.ids, repeat(None))):
            if buffer is not None and len(answers.values[index]):
                spent.append(buffer)  # a worker that cannot see the shared memory sends the row
            elif buffer is not None:
                places[index] = buffer
        buffers, count = list(places.values()), max(self._max_lent - shared.lent, 0)
        rows = shared.lend(buffers[:count]) + [shared.rows[i].copy() for i in buffers[count:]]
        for index, row in zip(places, rows, strict=True):
            answers.values[index] = row
        shared.release(spent + buffers[count:])
