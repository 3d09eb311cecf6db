"""The `Engine` of `RemoteLM`. It runs on a thread and an event loop of its own."""

import asyncio
import contextlib
import functools
import threading
from collections.abc import Callable, Collection
from typing import Any, cast

import msgspec
from websockets.exceptions import ConnectionClosed

from .._batch import Answer, Answers
from .._calls.blocking import is_blocking
from .._calls.freshness import LaterCount
from .._schedule.engine import AnyBatch, Engine, ModelInfo, Waiter
from .._schedule.queue import CallQueue
from .._schedule.work import Work
from .._wire import encode
from ..errors import EngineStartError
from .address import Address
from .connecting import ClientSocket, greet, open_socket, why_closed
from .liveness import TICK_SECONDS
from .outgoing import Outgoing
from .protocol import (
    NO_COPIES,
    Action,
    Drop,
    Greeting,
    Hello,
    Pin,
    Request,
    Submit,
    decode_reply,
)

_SILENT_TICKS = 6
_RELEASE_SECONDS = 0.1  # how long released pins wait for others to go with them


class _LaterAnswer(Waiter[bytes]):
    """A request's answer, which a call may await on its event loop or else block for."""

    def __init__(self, engine: Engine) -> None:
        super().__init__()
        self._engine, self._has_come = engine, asyncio.Event()
        self._loop = None if is_blocking.get() else asyncio.get_running_loop()

    def succeed(self, result: bytes) -> None:
        super().succeed(result)
        self._wake()

    def fail(self, error: Exception) -> None:
        super().fail(error)
        self._wake()

    async def get(self) -> bytes:
        try:
            self._engine.waiters.add(self)
            self._engine.check_may_wait()
            if self._loop is not None:
                await self._has_come.wait()
            return self.wait()
        finally:
            self._engine.waiters.discard(self)

    def _wake(self) -> None:
        if self._loop is not None:
            with contextlib.suppress(RuntimeError):  # the loop has closed
                self._loop.call_soon_threadsafe(self._has_come.set)


class RemoteEngine(Engine):
    """Sends queries to a server. An adapter id here is a pin; see `Submit`."""

    hello: Hello
    matches_grammars = False

    def __init__(self, address: Address, greeting: Greeting, has_copies: bool) -> None:
        super().__init__()
        self.has_copies = has_copies  # of its model, which may want the adapters later
        self.uploading = threading.RLock()  # the server keeps one upload for each connection
        self._address, self._greeting = address, greeting
        self._loop = asyncio.new_event_loop()
        self._closing = asyncio.Event()
        self._outbox: asyncio.Queue[bytes] = asyncio.Queue()
        self._requests: dict[int, Waiter[bytes]] = {}  # by id
        self._released_pins: list[int] = []
        self._timer: asyncio.TimerHandle | None = None
        self._kept: asyncio.TimerHandle | None = None
        self._is_mid_call = False  # the `has_more` that the server was last sent
        self._counts = Work(), 0
        connected: Waiter[None] = Waiter()
        self.thread = threading.Thread(
            target=self._run, args=[connected], name="genlm-client", daemon=True
        )
        self.thread.start()
        try:
            connected.wait()
        except BaseException:
            self.close()
            raise

    @property
    def info(self) -> ModelInfo:
        return self.hello.info

    def count_work(self) -> Work:
        return self.counts()[0]

    def counts(self) -> tuple[Work, int]:
        """The server's work for all clients, and this one's cache hits. It waits for the server."""
        if self.failure is None:
            self._counts = msgspec.msgpack.decode(self.request("stats"), type=tuple[Work, int])
        return self._counts

    def count_updates(self) -> LaterCount:
        """Ask how often the server's weights have changed. Later calls reach it after this."""
        answer = _LaterAnswer(self)

        async def wait() -> int:
            return msgspec.msgpack.decode(await answer.get(), type=int)

        self.check_may_wait()
        self.post(functools.partial(self._send_request, answer, "count_updates"))
        return wait

    def request(self, action: Action, **arguments: Any) -> bytes:
        """Have the server do something, after the calls that were made so far have their pins."""
        return self.block(lambda waiter: self._send_request(waiter, action, **arguments))

    def request_without_waiting(self, action: Action, **arguments: Any) -> None:
        self.post(lambda: self._send_request(Waiter(), action, **arguments))

    def keep(self, thing: object, seconds: float) -> None:
        """Hold a reference to something for a while, in place of what was kept before."""

        def start() -> None:
            if self._kept is not None:
                self._kept.cancel()
            self._kept = self._loop.call_later(seconds, [thing].clear)

        self.post(start)

    def post(self, task: Callable[[], object]) -> None:
        super().post(task)
        with contextlib.suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self._on_posted)

    def pin(self, pin: int, meaning: Pin) -> None:
        """Note what a pin stands for. Only a later query needs it, so nobody is woken."""
        super().post(lambda: self.outgoing.pins.update({pin: meaning}))

    def load_adapter(self, adapter_id: int, saved: object) -> None:
        raise NotImplementedError("a server's adapters go by name")

    def audit(self) -> None:
        self.request("stats")  # by then, each dropped query has its outcome
        assert not self.call(lambda: len(self.outgoing) or len(self._requests))

    def submit(self, batches: list[AnyBatch]) -> None:
        """Queue batches. `_serve`, which this runs in, then sends as many as it may."""
        # A later call that took one of these rows could get its others from newer weights.
        self._queue.stop_sharing_rows()
        if refused := self.outgoing.add(batches):
            self._loop.call_soon(self._serve, Answers(errors=refused))

    def drop(self, ids: Collection[int]) -> None:
        if sent := self.outgoing.drop(ids):
            self._send(Drop(sent))

    def clear_kv(self) -> None:
        raise NotImplementedError("that is a request, since the server may refuse it")

    def unload_adapter(self, adapter_id: int) -> None:
        if self.outgoing.pins.pop(adapter_id, None) is None:
            if not self._released_pins:
                self._loop.call_later(_RELEASE_SECONDS, self._release_pins)
            self._released_pins.append(adapter_id)

    @property
    def _queue(self) -> CallQueue:
        return cast(CallQueue, self.client)

    def _release(self) -> None:
        with contextlib.suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self._closing.set)
        if threading.current_thread() is not self.thread:
            self.thread.join(3)

    def _run(self, connected: Waiter[None]) -> None:
        why, cause = "the connection has ended", None
        try:
            with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
                runner.run(self._converse(connected))
        except EngineStartError as error:
            connected.fail(error)
        except BaseException as error:  # noqa: BLE001 - raised again in every caller
            why, cause = repr(error), error
        connected.fail(EngineStartError(f"could not connect to {self._address}: {why}"))
        self._lose(why, cause)
        self.client = self._kept = None

    async def _converse(self, connected: Waiter[None]) -> None:
        async with await open_socket(self._address) as socket:
            tasks: list[asyncio.Task[object]] = [asyncio.create_task(self._watch(socket))]
            self.hello = await greet(socket, self._address, self._greeting)
            self.outgoing = Outgoing(self.hello.width, self.hello.info)
            connected.succeed(None)
            work = self._read(socket), self._write(socket), self._closing.wait()
            tasks += map(asyncio.create_task, work)
            done, others = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            for task in others:
                task.cancel()
            for error in [task.exception() for task in done]:
                if isinstance(error, ConnectionClosed):
                    self._lose(why_closed(error))
                elif error is not None:
                    self._lose(repr(error), error)
            if not self.has_copies:
                await socket.close(reason=NO_COPIES)

    async def _read(self, socket: ClientSocket) -> None:
        while True:
            reply = decode_reply(await socket.recv(decode=False))
            self.shortages = reply.shortages
            if reply.update_waits and self._is_mid_call:
                self._queue.defer()
            for line in reply.step_lines:
                self._log_step(line)
            answers, ids = reply.answers, [*reply.answers.ids, *reply.answers.errors]
            requests = self._requests.keys() & ids
            for request_id in requests:
                waiter = self._requests.pop(request_id)
                if request_id in answers.errors:
                    waiter.fail(answers.errors[request_id])
                else:
                    waiter.succeed(bytes(answers.values[answers.ids.index(request_id)]))
            self.outgoing.finish(ids)
            self._queue.expects_more |= reply.is_partial
            self._serve(cast(Answers[Answer], answers) if len(requests) < len(ids) else None)
            if not reply.is_partial:
                self._queue.wake_answered()

    async def _write(self, socket: ClientSocket) -> None:
        while True:
            await socket.send(await self._outbox.get())

    async def _watch(self, socket: ClientSocket) -> None:
        async for _ in socket.ticks():
            if socket.silent_ticks >= _SILENT_TICKS:
                self._lose(f"it has been silent for {TICK_SECONDS * (_SILENT_TICKS - 1):g} s")
                socket.transport.abort()
                return

    def _lose(self, why: str, cause: BaseException | None = None) -> None:
        self.die(f"the server at {self._address} is gone ({why})", cause)

    def _on_posted(self) -> None:
        if not self._inbox.empty():
            self._serve()

    def _serve(self, answers: Answers[Answer] | None = None) -> None:
        if self._timer is not None:
            self._timer.cancel()
        if self.failure is not None:
            return
        try:
            if answers and self.client is not None:
                self.client.receive(answers)
            delay = self._run_inbox()
            self._send_queries()
        except Exception as error:  # noqa: BLE001 - raised again in every caller
            self._lose(repr(error), error)
            self._closing.set()
            return
        if delay is not None:
            self._timer = self._loop.call_later(max(delay, 0.001), self._serve)

    def _send_queries(self) -> None:
        messages = list(self.outgoing.messages())
        if not (messages or self._is_mid_call):
            return
        has_more = self.outgoing.has_held or self._queue.has_queued
        if not (messages or has_more):  # the rest of the call has been cancelled
            messages.append(Submit())
        for message in messages:
            message.logs_steps = self._logs_steps
            self._is_mid_call = has_more or message is not messages[-1]
            self._send(message)
        if not has_more and self._queue.admit_deferred():
            self._loop.call_soon(self._serve)

    def _send_request(self, waiter: Waiter[bytes], action: Action, **arguments: Any) -> None:
        if action in ("add_lora", "remove_lora", "remove_inputs"):
            pins, self.outgoing.pins = self.outgoing.pins, {}
            self._send(Submit(pins=pins))
        if action in ("add_images", "add_embeddings"):  # which may need the room of pinned inputs
            self._release_pins()
        request = Request(next(self.ids), action, **arguments)
        self._send(request)
        self._requests[request.id] = waiter

    def _release_pins(self) -> None:
        pins, self._released_pins = self._released_pins, []
        self._send(Submit(released_pins=pins))

    def _send(self, message: Submit | Drop | Request) -> None:
        if isinstance(message, Submit):
            message.has_more = self._is_mid_call
        self._outbox.put_nowait(encode(message))
