"""Runs the work on grammars that an engine does not wait for: a little at a time, and in turns."""

import functools
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable

from ..._grammars.turns import Turn, Turns
from .guided import Guided
from .workers import Work, Worker, WorkList

_FEW, _MOST = 4, 8  # workers; see `Turns`
_SLICE = 0.05  # seconds, after which a batch makes way for those that wait
_DEADLINE = 5  # CPU seconds to compile, or for one token


class _Run:
    """A batch that a worker is on. One without a turn holds a step's late mask."""

    worker: Worker

    def __init__(self, batch: WorkList, grammar: bytes, turn: Turn | None) -> None:
        self.batch, self.grammar, self.turn = batch, grammar, turn
        self._pieces, self._cpu, self._wall = 0, 0.0, 0.0  # when its piece was first seen

    def is_too_slow(self) -> bool:
        pieces, cpu, wall = self.batch.pieces, self.worker.cpu_seconds(), time.monotonic()
        if pieces != self._pieces:
            self._pieces, self._cpu, self._wall = pieces, cpu, wall
        # The wall time is less only where the CPU time is that of all threads.
        return bool(pieces) and min(cpu - self._cpu, wall - self._wall) > _DEADLINE


class Aside:
    """Gives the callers turns at a few workers. Call it from the engine's thread.

    The workers go on from one batch to the next by themselves, until that thread ends.
    """

    def __init__(self, make_work: Callable[[], Work]) -> None:
        self.lock = threading.Lock()  # over all of this. No batch starts while it is held.
        self.in_use: dict[bytes, list[_Run]] = {}  # by grammar, whose lexer may thus be locked
        self._make_work = make_work
        self._turns = Turns(_FEW, _MOST)
        self._waiting: dict[Turn, deque[WorkList]] = {}
        self._added: list[Guided] = []  # since the last `take_done`, so they make whole batches
        self._done: list[Guided] = []
        self._may_start = False

    @property
    def has_work(self) -> bool:
        with self.lock:
            return bool(self._added or self._waiting or self.in_use or self._done)

    def add(self, guided: Guided) -> None:
        self._added.append(guided)

    def watch(self, worker: Worker, batch: WorkList) -> None:
        """Keep other work off a grammar until a worker has ended, whose mask for it is late."""
        run = _Run(batch, batch.begun[-1].op.grammar, None)
        run.worker = worker
        with self.lock:
            self.in_use.setdefault(run.grammar, []).append(run)

    def take_done(self) -> list[Guided]:
        """Start what may start, and return the generations that are done. One may come twice."""
        with self.lock:
            for runs in list(self.in_use.values()):
                self._check(runs)
            self._queue(self._added)
            self._added = []
            while self._may_start and (run := self._next_run()) is not None:
                serve = functools.partial(self._serve, run, threading.current_thread())
                run.worker = Worker(serve)
                run.worker.start()
            done, self._done, self._may_start = self._done, [], False
        return done

    def wait(self, seconds: float) -> None:
        """Give the workers a moment."""
        with self.lock:
            runs = [] if self._done or self._added else next(iter(self.in_use.values()), [])[:1]
        for run in runs:
            run.worker.join(seconds)

    def _check(self, runs: list[_Run]) -> None:
        if any(run.is_too_slow() for run in runs):
            for run in runs.copy():  # the others are waiting for its lexer
                self._give_up(run)
        for run in runs.copy():
            if run.turn is not None:
                self._done += [run.batch.failed.pop() for _ in range(len(run.batch.failed))]
            elif not run.worker.is_alive():
                self._end(run)

    def _give_up(self, run: _Run) -> None:
        """Fail the generation that a worker is stuck on. Nothing can stop the worker itself."""
        rest = run.batch.take_rest()
        for stuck in run.batch.begun[-1:]:
            if stuck.matcher is not None:
                stuck.matcher.compilation.is_broken = True  # the worker may hold its lock
            for guided in stuck, *(each for each in rest if each.key == stuck.key):
                guided.error = f"the grammar is too slow: over {_DEADLINE} s for one token"
        if run.turn is not None:  # a step's generations come back by themselves
            self._done += run.batch.begun
        self._queue(rest)
        self._end(run)

    def _queue(self, generations: Iterable[Guided]) -> None:
        for guided in generations:
            turn = guided.job.caller, guided.op.grammar
            batches = self._waiting.setdefault(turn, deque())
            if not batches or batches[-1].begun:
                batches.append(WorkList([], self._make_work()))
                self._turns.add(turn)
                self._may_start = True
            batches[-1].left.append(guided)

    def _next_run(self) -> _Run | None:
        if (turn := self._turns.take(self.in_use)) is None:
            return None
        run = _Run(self._waiting[turn].popleft(), turn[1], turn)
        if self._waiting[turn]:
            self._turns.add(turn)
        else:
            del self._waiting[turn]
        self.in_use[run.grammar] = [run]
        return run

    def _end(self, run: _Run) -> None:
        runs = self.in_use[run.grammar]
        runs.remove(run)
        if not runs:
            del self.in_use[run.grammar]
        if run.turn is not None:
            self._turns.end(run.turn)
        self._may_start = True

    def _serve(self, run: _Run, engine: threading.Thread) -> None:
        """Run batches, on a worker."""

        def must_pause() -> bool:
            is_over = self._turns.has_waiting and time.monotonic() > start + _SLICE
            return is_over or not engine.is_alive()

        while True:
            start = time.monotonic()
            is_done = run.batch.run(must_pause)
            with self.lock:
                if run not in self.in_use.get(run.grammar, ()):  # it has been given up
                    return
                assert run.turn is not None
                self._end(run)
                if is_done:
                    self._done += run.batch.begun
                else:
                    self._waiting.setdefault(run.turn, deque()).appendleft(run.batch)
                    self._turns.add(run.turn)
                if not engine.is_alive() or (following := self._next_run()) is None:
                    return
                following.worker, run = run.worker, following
