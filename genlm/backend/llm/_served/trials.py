"""Tries the clients' new grammars, while all other queries go on. It runs on the event loop."""

import asyncio
import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Generic, TypeVar, cast

from .._grammars.trial import Trial
from .._grammars.turns import Turn, Turns
from .._recent import Recent
from .gate import UpdateGate

Q = TypeVar("Q")
Client = Callable[[bytes, Exception | None], None]  # it is told what is wrong with a grammar

_FEW, _MOST = 2, 4  # child processes; see `Turns`
_PASSED_BYTES = 16 << 20


class Trials:
    """A server's trials. `prepare` is called on another thread, after each that is passed."""

    def __init__(self, prepare: Callable[[], None]) -> None:
        self._prepare = prepare
        self._passed: Recent[bool] = Recent(period_bytes=_PASSED_BYTES)
        self._turns = Turns(_FEW, _MOST)
        self._running: dict[Turn, Trial] = {}  # without those that are cancelled
        self._threads = ThreadPoolExecutor(_MOST, "genlm-trial")
        self._is_closed = False

    def has_passed(self, grammar: bytes) -> bool:
        return bool(self._passed.get(grammar))

    def request(self, client: Client, grammar: bytes) -> None:
        self._turns.add((client, grammar))
        self._start_soon()

    def cancel(self, client: Client, grammar: bytes) -> None:
        self._turns.discard((client, grammar))
        if (trial := self._running.pop((client, grammar), None)) is not None:
            trial.cancel()

    def close(self) -> None:
        self._is_closed = True
        while self._running:
            self._running.popitem()[1].cancel()
        self._threads.shutdown()  # their processes are gone, so they end at once

    def _start_soon(self) -> None:
        asyncio.get_running_loop().call_soon(self._start)  # when the whole message is in

    def _start(self) -> None:
        while not self._is_closed and (turn := self._turns.take()) is not None:
            trial = self._running[turn] = Trial(turn[1])
            outcome = asyncio.wrap_future(self._threads.submit(self._run, trial))
            outcome.add_done_callback(functools.partial(self._end, turn))

    def _run(self, trial: Trial) -> None:
        trial.run()
        self._prepare()

    def _end(self, turn: Turn, outcome: asyncio.Future[None]) -> None:
        (client, grammar), error = turn, cast(Exception | None, outcome.exception())
        self._turns.end(turn)
        self._start_soon()
        if error is None:
            self._passed.put(grammar, True, len(grammar))
        if self._running.pop(turn, None) is not None:
            cast(Client, client)(grammar, error and error.with_traceback(None))


class Untried(Generic[Q]):
    """One client's queries that wait for trials. Updates of the weights wait for them in turn.

    `on_outcome` gets a grammar's queries by id, and what is wrong with it, if anything.
    """

    def __init__(
        self,
        trials: Trials,
        gate: UpdateGate,
        on_outcome: Callable[[dict[int, Q], Exception | None], None],
    ) -> None:
        self._trials, self._gate, self._on_outcome = trials, gate, on_outcome
        self._queries: dict[bytes, dict[int, Q]] = {}  # by grammar and id
        self._grammars: dict[int, bytes] = {}  # by id

    def add(self, query_id: int, grammar: bytes, query: Q) -> None:
        if grammar not in self._queries:
            self._trials.request(self._hear, grammar)
            self._gate.hold(self)
        self._queries.setdefault(grammar, {})[query_id] = query
        self._grammars[query_id] = grammar

    def pop(self, query_id: int) -> Q | None:
        """Forget a query, if it is here. A trial is cancelled with the last of its queries."""
        if (grammar := self._grammars.pop(query_id, None)) is None:
            return None
        query = self._queries[grammar].pop(query_id)
        if not self._queries[grammar]:
            del self._queries[grammar]
            self._trials.cancel(self._hear, grammar)
        if not self._queries:
            self._gate.release(self)
        return query

    def clear(self) -> None:
        for query_id in list(self._grammars):
            self.pop(query_id)

    def _hear(self, grammar: bytes, error: Exception | None) -> None:
        queries = self._queries[grammar].copy()
        self._on_outcome(queries, error)
        for query_id in queries:
            self.pop(query_id)
