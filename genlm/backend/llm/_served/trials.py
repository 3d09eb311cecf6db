"""Tries the clients' new grammars, while all other queries go on. It runs on the event loop."""

import asyncio
import functools
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import cast

from .._grammars.trial import Trial
from .._grammars.turns import Turn, Turns
from .._recent import Recent

Client = Callable[[bytes, Exception | None], None]  # it is told what is wrong with a grammar

_FEW, _MOST = 2, 4  # child processes; see `Turns`
_PASSED_BYTES = 16 << 20


class Trials:
    """A server's trials. `prepare` is called on another thread, after each that is passed."""

    def __init__(self, prepare: Callable[[], None]) -> None:
        self._prepare = prepare
        self._passed: Recent[bool] = Recent(period_bytes=_PASSED_BYTES)
        self._turns = Turns(_FEW, _MOST)
        self._wanted: dict[Client, set[bytes]] = {}
        self._running: dict[Turn, Trial] = {}  # without those that are cancelled
        self._threads = ThreadPoolExecutor(_MOST, "genlm-trial")
        self._is_closed = False

    def has_passed(self, grammar: bytes) -> bool:
        return bool(self._passed.get(grammar))

    def want(self, client: Client, grammars: Iterable[bytes]) -> None:
        """Set the grammars that a client waits for. Its other trials are cancelled."""
        before, now = self._wanted.pop(client, set()), dict.fromkeys(grammars)
        for grammar in before - now.keys():
            self._turns.discard((client, grammar))
            if (trial := self._running.pop((client, grammar), None)) is not None:
                trial.cancel()
        for grammar in now:
            if grammar not in before:
                self._turns.add((client, grammar))
        if now:
            self._wanted[client] = set(now)
            self._start()

    def close(self) -> None:
        self._is_closed = True
        while self._running:
            self._running.popitem()[1].cancel()
        self._threads.shutdown()  # their processes are gone, so they end at once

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
        if error is None:
            self._passed.put(grammar, True, len(grammar))
        if self._running.pop(turn, None) is not None:
            cast(Client, client)(grammar, error and error.with_traceback(None))
        self._start()
