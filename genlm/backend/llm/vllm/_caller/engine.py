"""The engine seam over `AsyncLLM`: each wave becomes one request per data-parallel engine."""

import asyncio
import contextlib
import itertools
import shutil
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import numpy as np

from ..._remote.masks import MaskLedger
from ..._remote.routing import Router
from ..._remote.shared_rows import SharedRows
from ..._remote.slots import Slots
from ..._remote.wire import KEY, Command, Header, Order, Reply, Report, decode_reply, encode
from ..._seam.engine import Engine, Wave
from ..._seam.jobs import Answer, Draw, Job, Row
from ..._seam.reduce import Assembly
from ...errors import EngineDeadError
from .. import _internals
from .adapters import check_verdicts, copy_adapter
from .launch import Launch

T = TypeVar("T")

_ROW_BYTES_IN_FLIGHT = 256 << 20
_HEALTH_SECONDS = 0.5


class VllmEngine(Engine):
    """All its state belongs to the launch's loop."""

    max_waves = 32  # vLLM batches what arrives during a step, and one long prefill stalls nobody

    def __init__(self, launch: Launch, width: int, shared_memory: bool, spare: int) -> None:
        """`spare` is the number of the row cache's rows that may stay in shared memory."""
        super().__init__()
        config = launch.llm.vllm_config
        self.num_embeddings = config.model_config.get_vocab_size()
        self.max_queries = max(1, min(self.max_queries, _ROW_BYTES_IN_FLIGHT // (4 * width)))
        self.launch = launch
        self._width = width
        self._ranks = range(config.parallel_config.data_parallel_size)
        self._router = Router(len(self._ranks))
        self._masks = [MaskLedger() for _ in self._ranks]
        self._adapter_paths: dict[int, str] = {}
        self._serials = itertools.count(1)
        self._in_order = asyncio.Lock()
        self._tasks: set[asyncio.Task[Any]] = set()

        self.shared = None
        if shared_memory:
            self.shared = SharedRows.create(self.max_queries + spare, width)
            self.shared = self.shared or SharedRows.create(self.max_queries, width)
        count = len(self.shared.rows) if self.shared else self.max_queries
        self.slots = Slots(self.max_queries, count - self.max_queries)
        try:
            path = self.shared.path if self.shared else None
            launch.call(self._on_workers("genlm_connect", width, path, count))
        finally:
            if self.shared is not None:
                self.shared.unlink()
        self.max_context_length = min(report.max_context_length for report in self.reports())

    def submit(self, wave: Wave) -> None:
        self._soon(self._answer, wave)

    def clear_kv(self) -> None:
        self._soon(self._command, "clear_kv")

    def use_blocks(self) -> None:
        self.launch.call(self._command("use_blocks"))

    def reports(self) -> list[Report]:
        return [r.report for r in self.launch.call(self._command("report")) if r.report]

    def load_adapter(self, adapter_id: int, path: Path) -> None:
        copy = self.launch.scratch / f"adapter-{adapter_id}"
        copy_adapter(path, copy, self.launch.llm.vllm_config)
        self._adapter_paths[adapter_id] = str(copy)
        verdicts = self.launch.call(self._on_workers("genlm_add_adapter", adapter_id, str(copy)))
        try:
            check_verdicts(verdicts)
        except ValueError:
            self.launch.call(self._unload_adapter(adapter_id))
            raise

    def unload_adapter(self, adapter_id: int) -> None:
        self._soon(self._unload_adapter, adapter_id)

    def close(self) -> None:
        self.launch.close()
        self.shared = None

    async def _answer(self, wave: Wave) -> None:
        orders = {r: self._order(r, jobs) for r, jobs in self._router.assign(wave.jobs).items()}
        try:
            replies = await self._exchange(orders)
        except EngineDeadError as error:
            wave.fail(error)
            return
        assembly = Assembly(wave.jobs, self._width)
        for reply in replies:
            for parcel in reply.parcels:
                assembly.add(parcel.index, parcel.offset, np.frombuffer(parcel.values, np.float32))
        rows: dict[int, Answer | None] = {}
        for rank, order in orders.items():
            for index, slot in order.header.slots.items():
                rows[index] = self.shared.read(slot, order.header.serial) if self.shared else None
            self.slots.lend(list(order.header.slots.values()), wave.recall)
            self._router.release(rank, order.jobs)
            self._masks[rank].release(order.header.mask_ids.values())
        wave.finish(
            [assembly.answer(i) if (row := rows.get(i)) is None else row for i in range(wave.size)]
        )

    def _order(self, rank: int, jobs: list[Job]) -> Order:
        order = Order(Header(next(self._serials)), jobs)
        header = order.header
        whole = [read.index for job in jobs for read in job.reads if isinstance(read.op, Row)]
        header.slots = dict(zip(whole, self.slots.take(len(whole)), strict=True))
        for job in jobs:
            if job.adapter_id:
                order.adapter_paths[job.adapter_id] = self._adapter_paths[job.adapter_id]
            for read in job.reads:
                op = read.op
                if isinstance(op, Draw) and op.mask is not None:
                    header.mask_ids[read.index] = self._masks[rank].acquire(op.mask, order.masks)
                    read.op = msgspec.structs.replace(op, mask=None)
        return order

    async def _command(self, command: Command) -> list[Reply]:
        return await self._exchange(
            {rank: Order(Header(next(self._serials)), command=command) for rank in self._ranks}
        )

    async def _exchange(self, orders: dict[int, Order]) -> list[Reply]:
        with self._death_named():
            async with self._in_order:
                outputs = [await self._send(rank, order) for rank, order in orders.items()]
            self.slots.recall_old()  # any copying is done while the engine is busy
            replies = [decode_reply((await o.get()).kv_transfer_params[KEY]) for o in outputs]
        for steps, computed, reused in (reply.work for reply in replies):
            self.work.forward_steps += steps
            self.work.tokens_computed += computed
            self.work.tokens_reused += reused
        return replies

    async def _send(self, rank: int, order: Order) -> Any:
        params = _internals.SamplingParams(
            max_tokens=1,
            temperature=0,
            detokenize=False,
            skip_clone=True,
            extra_args={KEY: encode(order)},
        )
        return await self.launch.llm.add_request(
            str(order.header.serial),
            {"type": "token", "prompt_token_ids": [0]},
            params,
            data_parallel_rank=rank if len(self._ranks) > 1 else None,
        )

    async def _unload_adapter(self, adapter_id: int) -> None:
        await self._on_workers("remove_lora", adapter_id)
        shutil.rmtree(self._adapter_paths.pop(adapter_id))

    async def _on_workers(self, method: str, *args: Any) -> list[Any]:
        with self._death_named():
            return await self._unless_dead(self.launch.llm.call_all_workers(method, args))

    async def _unless_dead(self, call: Awaitable[T]) -> T:
        """vLLM fails the requests of a dead engine, but leaves its other calls waiting."""
        task = asyncio.ensure_future(call)
        try:
            while not (await asyncio.wait([task], timeout=_HEALTH_SECONDS))[0]:
                if self.launch.llm.errored:
                    raise self.launch.llm.dead_error
            return task.result()
        finally:
            task.cancel()

    @contextlib.contextmanager
    def _death_named(self) -> Iterator[None]:
        """We send vLLM only what it accepts, so after any error it can no longer be trusted."""
        try:
            yield
        except Exception as error:
            cause = self.launch.cause() or (None if self.launch.llm.errored else repr(error))
            message = f"the vLLM engine has died ({cause or 'its process was killed'})"
            raise EngineDeadError(f"{message}; load the model again") from error

    def _soon(self, function: Callable[..., Coroutine[Any, Any, Any]], *args: Any) -> None:
        def start() -> None:
            task = asyncio.ensure_future(function(*args))
            self._tasks.add(task)
            task.add_done_callback(self._forget)

        with contextlib.suppress(RuntimeError):  # the loop has closed
            self.launch.loop.call_soon_threadsafe(start)

    def _forget(self, task: asyncio.Task[Any]) -> None:
        self._tasks.discard(task)
        with contextlib.suppress(asyncio.CancelledError, EngineDeadError):  # the next wave says so
            task.result()
