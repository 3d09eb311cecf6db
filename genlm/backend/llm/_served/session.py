"""One client's connection, on the server. All of it runs on the server's event loop."""

import asyncio
import collections
from collections.abc import Awaitable, Hashable
from typing import NamedTuple

import msgspec
from websockets.asyncio.server import ServerConnection

from .._batch import Adapter, Answer
from .._inputs import Entry, Hold
from .._reduce.ops import Generate
from .._schedule.call import Call, Loop
from .._schedule.engine import AnyBatch
from .._wire import WireBatch, encode
from ..base import AsyncLM
from ..errors import BackendError
from .checks import Intake, ProtocolError
from .gate import UpdateGate
from .inputs import ADDS, ClientInputs
from .liveness import TICK_SECONDS, Listening
from .owners import Owners
from .protocol import (
    KEEP_SECONDS,
    LEAST_WEIGHT,
    MAX_NAME,
    MAX_OPEN,
    MAX_QUERY,
    NO_COPIES,
    Drop,
    Pin,
    Reply,
    Request,
    Submit,
    decode_from_client,
    too_heavy,
    weight,
)
from .trials import Trials, Untried
from .updates import Updates

_STALLED_TICKS = 15  # for a client with open queries or unread answers, or that holds up an update
_IDLE_TICKS = 1800  # for any other, which costs little and may be in a debugger
_REPLY_BYTES = 2 << 20  # a message is ended once it has this many
_MAX_PINS = 1 << 18
_MAX_PINNED_INPUTS = 1 << 20  # counted once for each pin
_MAX_CALLERS = 8  # a client's further callers count as one, since callers share the engine equally
_MAX_STEP_LINES = 8192  # that wait for the next answers
_DROPPED = BackendError("the query was dropped")
_WHOSE_ADAPTERS = (
    "; a client has only its own adapters and its copies', unless all set share_adapters=True, and "
    f"the server drops those at most {KEEP_SECONDS // 60} minutes after the last of them has gone"
)


class ServerSocket(Listening, ServerConnection):
    pass


class _Pinned(NamedTuple):
    adapter: Adapter | None
    inputs: dict[Entry, Hold]


class _Waiter:
    """The `LoopWaiter` of one query's call. `store` and `get_loop` run on any thread.

    One callback tells all the waiters that a step ends, so their answers are ready together.
    """

    __slots__ = ("answer", "id", "session")

    def __init__(self, session: "Session", query_id: int) -> None:
        self.session, self.id = session, query_id
        self.answer: Answer = b""

    def store(self, index: int, answer: Answer) -> None:
        self.answer = answer

    def get_loop(self) -> Loop:
        return self.session.loop

    def done(self) -> bool:
        return not self.session.is_running(self.id)

    def set_result(self, result: None) -> None:
        self.session.end(self.id, self.answer)

    def set_exception(self, error: Exception) -> None:
        self.session.end(self.id, error)


class Session:
    """Runs a client's queries through the model's one queue, each as a call of its own."""

    def __init__(
        self,
        lm: AsyncLM,
        socket: ServerSocket,
        gate: UpdateGate,
        trials: Trials,
        owners: Owners,
        owner: str,
        inputs: ClientInputs,
        allow_updates: bool,
    ) -> None:
        self.queries = 0
        self.loop = asyncio.get_running_loop()
        self._lm, self._socket, self._gate = lm, socket, gate
        self._owners, self._owner, self._inputs = owners, owner, inputs
        self._adapters = owners.join(owner)
        self._front, self._info = lm._front, lm._front.info
        self._intake = Intake(self._front.width, self._info)
        self._trials = trials
        self._untried: Untried[AnyBatch] = Untried(trials, gate, self._after_trial)
        self._updates = Updates(lm, self._adapters, gate) if allow_updates else None
        # The request that is being carried out, which may outlast the connection.
        self._request: asyncio.Task[None] | None = None
        self._pins: dict[int, _Pinned | ValueError] = {0: _Pinned(None, {})}
        self._pinned_inputs = 0
        self._weights: dict[int, int] = {}  # by id, until its outcome is sent
        self._open_weight = 0
        self._arrived: dict[int, AnyBatch] = {}  # each query by id, until the gate lets it in
        self._has_more = False  # as its last `Submit` said
        self._must_ask_to_finish = False
        self._calls: dict[int, Call] = {}
        self._callers: collections.Counter[Hashable] = collections.Counter()  # their open calls
        self._ended: collections.deque[tuple[int, Answer | Exception]] = collections.deque()
        self._due = 0  # how many of those were ready together and are still unsent
        self._has_ended = asyncio.Event()
        self._is_busy = False  # with a request, and so not reading
        self._cache_hits = 0
        self._earlier_shortages = lm._engine.shortages
        self._step_lines: collections.deque[str] = collections.deque(maxlen=_MAX_STEP_LINES)

    async def run(self) -> None:
        """Serve until the connection ends, which raises `ConnectionClosed` or `ProtocolError`."""
        tasks = [asyncio.create_task(each) for each in (self._read(), self._write(), self._watch())]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            errors = [task.exception() for task in done]  # each is read, or asyncio would log it
            raise errors[0] or AssertionError
        finally:
            for task in tasks:
                task.cancel()
            for call in self._calls.values():
                self._front.batcher.abandon(call)
            self._lm._engine.on_step.discard(self._step_lines.append)
            for each in self._calls, self._arrived, self._untried, self._pins, self._ended:
                each.clear()
            self._has_more = False
            self._gate.forget(self)
            if self._request is None or self._request.done():
                self._leave()
            else:
                self._request.add_done_callback(lambda _: self._leave())

    def ask_to_finish(self) -> None:
        self._must_ask_to_finish = True
        self._has_ended.set()

    def start_queries(self) -> None:
        grammars = {
            query_id: op.grammar
            for query_id, query in self._arrived.items()
            if type(op := query.ops[0]) is Generate and op.grammar
        }
        new = {each for each in set(grammars.values()) if not self._trials.has_passed(each)}
        if not self._gate.lets_in(self, self._has_more, needs_trials=bool(new)):
            return
        arrived, self._arrived = self._arrived, {}
        for query_id, grammar in grammars.items():
            if grammar in new:
                self._untried.add(query_id, grammar, arrived.pop(query_id))
        self._start(arrived)

    def is_running(self, query_id: int) -> bool:
        """Whether a query has started, and has been neither answered nor given up."""
        return query_id in self._calls

    def end(self, query_id: int, outcome: Answer | Exception) -> None:
        """Queue an outcome for the next reply. Only an id's first outcome counts."""
        self._ended.append((query_id, outcome))
        self._has_ended.set()

    def _start(self, queries: dict[int, AnyBatch]) -> None:
        try:
            calls = list(map(self._new_call, queries.values()))
            self._front.batcher.start([call for call in calls if call is not None])
        except BackendError as error:  # the model has stopped, and so will the server
            for query_id in queries:
                self.end(query_id, error)

    def _after_trial(self, queries: dict[int, AnyBatch], error: Exception | None) -> None:
        if error is None:
            self._start(queries)
        else:
            for query_id in queries:
                self.end(query_id, error)

    def _leave(self) -> None:
        if self._updates is not None:
            self._updates.discard_upload()
        self._inputs.close()
        close = self._socket.protocol.close_rcvd
        self._owners.leave(self._owner, may_return=close is None or close.reason != NO_COPIES)

    async def _read(self) -> None:
        while True:
            try:
                message = decode_from_client(await self._socket.recv(decode=False))
            except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
                raise ProtocolError(f"a message is malformed: {error}") from error
            if isinstance(message, Submit):
                self._submit(message)
            elif isinstance(message, Drop):
                for query_id in message.ids:
                    waiting = self._arrived.pop(query_id, None) or self._untried.pop(query_id)
                    if waiting or query_id in self._calls:
                        self._forget_call(query_id)
                        self.end(query_id, _DROPPED)
            else:
                self._open(message.id, LEAST_WEIGHT)
                await self._carry_out(message)
            del message
            await asyncio.sleep(0)  # `recv` does not yield while messages are waiting

    async def _write(self) -> None:
        while True:
            await self._has_ended.wait()
            self._has_ended.clear()
            while self._ended or self._must_ask_to_finish:
                await self._socket.send(encode(self._take_reply()))
                await asyncio.sleep(0)

    async def _watch(self) -> None:
        unread = unread_ticks = queries = holding_ticks = 0
        async for _ in self._socket.ticks():
            before, unread = unread, self._socket.transport.get_write_buffer_size()
            unread_ticks = unread_ticks + 1 if 0 < before <= unread else 0
            if self._is_busy:
                self._socket.silent_ticks = 0
            limit = _STALLED_TICKS if self._weights else _IDLE_TICKS
            if self._socket.silent_ticks > limit or unread_ticks > _STALLED_TICKS:
                self._socket.transport.abort()
                raise ProtocolError(f"it stalled for {_STALLED_TICKS * TICK_SECONDS:g} s or more")
            is_idle = not self._weights and queries == self.queries
            holding_ticks = holding_ticks + 1 if is_idle and self._gate.waits_for(self) else 0
            queries = self.queries
            if holding_ticks > _STALLED_TICKS:
                raise ProtocolError("it stalled inside a call, for which an update was waiting")

    def _take_reply(self) -> Reply:
        reply, size = Reply(shortages=self._lm._engine.shortages - self._earlier_shortages), 0
        reply.step_lines = [self._step_lines.popleft() for _ in range(len(self._step_lines))]
        reply.update_waits, self._must_ask_to_finish = self._must_ask_to_finish, False
        self._due = self._due or len(self._ended)
        while self._due and size < _REPLY_BYTES:
            self._due -= 1
            query_id, outcome = self._ended.popleft()
            if (its_weight := self._weights.pop(query_id, None)) is None:
                continue
            self._open_weight -= its_weight
            self._forget_call(query_id)
            if isinstance(outcome, Exception):
                reply.answers.errors[query_id] = outcome
            else:
                reply.answers.ids.append(query_id)
                reply.answers.values.append(values := memoryview(outcome))  # type: ignore[arg-type]
                size += values.nbytes
        reply.is_partial = self._due > 0
        return reply

    def _open(self, query_id: int, its_weight: int) -> None:
        if query_id in self._weights:
            raise ProtocolError("an id is in use already")
        self._check_room(its_weight)
        self._weights[query_id] = its_weight
        self._open_weight += its_weight

    def _check_room(self, more: int) -> None:
        if self._open_weight + more > MAX_OPEN + LEAST_WEIGHT * 1024:  # room for requests
            raise ProtocolError(f"it has over {MAX_OPEN >> 20} MiB of queries open")

    def _submit(self, message: Submit) -> None:
        packet = message.packet
        self._intake.keep(packet)
        self._pin(message.pins)
        if packet.batches:
            listeners = self._lm._engine.on_step
            (listeners.add if message.logs_steps else listeners.discard)(self._step_lines.append)
        for wire in packet.batches:
            self._take_in(wire)
        self._has_more = message.has_more
        self.start_queries()
        self.queries += sum(len(wire.ids) for wire in packet.batches)
        self._intake.forget(packet)
        for pin in filter(None, message.released_pins):
            self._unpin(pin)

    def _take_in(self, wire: WireBatch) -> None:
        """Open a batch's queries. If any is unsound, they all get its error."""
        if not 0 < len(wire.ops) <= len(wire.ids):
            raise ProtocolError("a batch is malformed")
        self._check_room(LEAST_WEIGHT * len(wire.ids))  # before any work for each query
        try:
            batch = self._intake.check(wire)
            weights = [
                weight(op, mask, tokens.length, self._front.width, self._info)
                for op, mask, tokens in zip(batch.ops, batch.masks, batch.contexts, strict=True)
            ]
            if (heaviest := max(weights, default=0)) > MAX_QUERY:
                raise too_heavy(heaviest)
            pinned = self._pins.get(wire.adapter_id, ValueError("the adapter was never named"))
            if isinstance(pinned, ValueError):
                raise ValueError(pinned)
            batch.adapter = pinned.adapter
            if self._intake.has_inputs(wire):
                self._inputs.store.attach(batch, among=pinned.inputs)
        except ValueError as error:
            for query_id in wire.ids:
                self._open(query_id, LEAST_WEIGHT)
                self.end(query_id, error.with_traceback(None))
            return
        for index, query_id in enumerate(batch.ids):
            self._open(query_id, weights[index])
            self._arrived[query_id] = batch.take([index])

    def _new_call(self, query: AnyBatch) -> Call | None:
        """The call for a batch of one query, unless that has been answered at once."""
        reply = _Waiter(self, query.ids[0])
        call = self._front.batcher.new_call(query, reply.store)
        if not call.missing:
            self._cache_hits += call.cache_hits
            reply.set_result(None)
            return None
        key: Hashable = id(self), query.caller
        if key not in self._callers and len(self._callers) >= _MAX_CALLERS:
            key = id(self)
        call.waiter, call.caller_key = reply, key
        self._calls[reply.id] = call
        self._callers[key] += 1
        return call

    def _forget_call(self, query_id: int) -> None:
        if (call := self._calls.pop(query_id, None)) is not None:
            self._front.batcher.abandon(call)
            self._cache_hits += call.cache_hits
            self._callers[call.caller_key] -= 1
            if not self._callers[call.caller_key]:
                del self._callers[call.caller_key]

    def _pin(self, pins: dict[int, Pin]) -> None:
        if len(self._pins) + len(pins) > _MAX_PINS or not self._pins.keys().isdisjoint(pins):
            raise ProtocolError("its pins are malformed or too many")
        for pin, meaning in pins.items():
            name, hint = meaning.adapter and meaning.adapter[:MAX_NAME], _WHOSE_ADAPTERS
            try:
                adapter, hint = self._adapters.find(name), ""
                inputs = self._inputs.store.hold(meaning.inputs) if meaning.inputs else {}
            except ValueError as error:
                self._pins[pin] = ValueError(str(error)[: 200 if hint else None] + hint)
                continue
            self._pins[pin] = _Pinned(adapter, inputs)
            self._pinned_inputs += len(inputs)
            if self._pinned_inputs > _MAX_PINNED_INPUTS:
                raise ProtocolError("its unfinished calls have too many inputs")

    def _unpin(self, pin: int) -> None:
        if isinstance(pinned := self._pins.pop(pin, None), _Pinned):
            self._pinned_inputs -= len(pinned.inputs)

    async def _carry_out(self, request: Request) -> None:
        if request.action == "stats":
            self.end(request.id, encode((self._lm._engine.count_work(), self._cache_hits)))
        elif request.action == "count_updates":
            await self._answer(request.id, self._count_updates())
        elif request.action == "remove_inputs":
            await self._answer(request.id, self._inputs.carry_out(request))
        elif request.action in ("upload_input", "cancel_add", *ADDS):
            await self._finish_request()
            work = self._inputs.carry_out(request)
            self._request = asyncio.create_task(self._answer(request.id, work))
            if request.action not in ADDS:  # its queries go on while images are encoded
                await self._finish_request()
        else:
            await self._finish_request()
            self._request = asyncio.create_task(self._answer(request.id, self._update(request)))
            await self._finish_request()

    async def _count_updates(self) -> bytes:
        count = self._front.batcher.freshness.count_updates()
        return encode(await count())

    async def _finish_request(self) -> None:
        if self._request is not None:
            self._is_busy = True
            await asyncio.shield(self._request)
            self._is_busy, self._request = False, None

    async def _answer(self, request_id: int, work: Awaitable[bytes | None]) -> None:
        try:
            self.end(request_id, await work or b"")
        except Exception as error:  # noqa: BLE001 - raised again in the client
            self.end(request_id, error.with_traceback(None))  # which would keep an upload

    async def _update(self, request: Request) -> None:
        if self._updates is None:
            raise PermissionError(
                "this server was started without --allow-updates, so its adapters, weights and "
                "caches cannot be changed"
            )
        if len(request.name) >= MAX_NAME:
            raise ValueError(f"a server takes names of fewer than {MAX_NAME} characters")
        if request.action == "update_weights" and self._has_more:
            raise ValueError("an update would wait for its own client's call")
        await self._updates.carry_out(request)
