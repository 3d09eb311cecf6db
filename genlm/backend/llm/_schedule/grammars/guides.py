"""Does the matchers' work for an engine, so that a slow grammar holds up no other call.

The engine's thread advances a matcher itself, and waits briefly for a step's masks. All other work
is *set aside*: it runs on other threads, while the engine goes on without those generations. That
is compiling, replaying an unknown `so_far`, and all for a grammar that is slow.
"""

import contextlib
import functools
import threading
import time
from collections.abc import Iterable, Iterator, Sequence

from ..._grammars.footprint import Footprint
from ..._grammars.matcher import Matcher, MatcherError
from ..._grammars.vocabulary import Index, TokenizerFacts
from .aside import Aside
from .guided import Guided, Masks
from .known import Key, KnownMatchers
from .workers import Worker, WorkList

# In seconds. What a grammar takes for a token beyond the allowance adds to its debt.
_ALLOWANCE, _MAX_DEBT = 0.002, 0.05
_PATIENCE = 0.1  # how long a step waits for one mask


class Guides:
    """Plans the steps of generations under grammars. Call it from the engine's thread."""

    def __init__(self) -> None:
        self.vocab: Sequence[bytes] = ()
        self.facts: TokenizerFacts | None = None  # set before the first generation
        self._index: Index | None = None
        self._index_lock = threading.Lock()
        self._known = KnownMatchers()
        self._ready: list[Guided] = []
        self._aside = Aside(lambda: functools.partial(self._work_aside, {}, {}))

    @property
    def has_work(self) -> bool:
        return bool(self._ready) or self._aside.has_work

    def advance(self, guided: Guided) -> None:
        """Plan a generation's next step, now or aside. `take_ready` then returns it."""
        if guided.matcher is None:
            guided.matcher = self._known.copy_of(guided.key)
        with self._aside.lock:
            if not (guided.is_late or guided.op.grammar in self._aside.in_use or _is_slow(guided)):
                start = time.thread_time()
                try:
                    for _ in guided.catch_up():
                        pass
                    guided.plan()
                except MatcherError:
                    pass  # it is tried again aside
                else:
                    self._charge(guided, start)
                    self._ready.append(guided)
                    return
        self._aside.add(guided)

    def take_ready(self) -> list[Guided]:
        """The generations that now have a planned step or an error. One may come twice."""
        ready, self._ready = self._ready, []
        return ready + self._aside.take_done()

    def wait(self, seconds: float) -> None:
        """Give the work that is set aside a moment. For an engine that has nothing else to do."""
        if not self._ready:
            self._aside.wait(seconds)

    def make_masks(self, generations: Iterable[Guided]) -> None:
        """Make the masks for a step that is under way. A slow grammar's may be left out.

        They are made one after another, so hundreds of them may outlast a GPU's step.
        """
        left = [guided for guided in generations if guided.mask is None and not guided.is_late]
        work = functools.partial(self._make_mask_unless_slow, {})
        while left:
            batch = WorkList(left, work)
            worker = Worker(batch.run)
            worker.start()
            _wait_unless_stuck(worker, batch)
            left = batch.take_rest()
            if worker.is_alive():
                self._aside.watch(worker, batch)
                left = [each for each in left if each.op.grammar != batch.begun[-1].op.grammar]

    def remember(self, guided: Guided) -> None:
        """Keep the matcher of a generation that has ended, for the calls that continue it."""
        if guided.matcher is not None:
            self._put(guided.key, guided.matcher)

    def forget(self) -> None:
        self._known = KnownMatchers()

    def _work_aside(self, masks: Masks, errors: dict[Key, str], guided: Guided) -> Iterator[None]:
        """Plan a generation's step, and make its mask. The first two arguments are the batch's."""
        with self._index_lock:
            assert self.facts is not None
            index = self._index = self._index or Index(self.vocab, self.facts)
        key, start = guided.key, (guided.op.grammar, b"")
        guided.error = guided.error or errors.get(key)
        yield
        try:
            if guided.matcher is None or guided.matcher.compilation.is_broken:
                guided.matcher = self._known.copy_of(key) or self._known.copy_of(start)
            if guided.matcher is None:
                guided.matcher = _compile(index, guided.op.grammar)
                self._put(start, guided.matcher.copy())
            yield from self._prepare(guided, masks)
        except MatcherError:
            # Other texts may have used up a limit of the shared lexer, so try one of its own.
            try:
                yield
                guided.matcher = _compile(index, guided.op.grammar)
                yield from self._prepare(guided, masks)
            except MatcherError as error:
                guided.error = errors[key] = f"the grammar cannot be used on this text: {error}"

    def _prepare(self, guided: Guided, masks: Masks) -> Iterator[None]:
        assert guided.matcher is not None
        before, footprint = guided.matcher.length, guided.matcher.compilation.footprint
        yield
        start = time.thread_time()
        for _ in guided.catch_up():
            footprint.uncounted += time.thread_time() - start
            yield  # it may go on on another thread
            start = time.thread_time()
        if guided.matcher.length > before + 1 and guided.error is None:
            self._put(guided.key, guided.matcher.copy())
        start = time.thread_time()
        guided.plan()
        guided.make_mask(masks)
        self._charge(guided, start)

    def _make_mask_unless_slow(self, masks: Masks, guided: Guided) -> Iterator[None]:
        yield
        if not _is_slow(guided):
            start = time.thread_time()
            with contextlib.suppress(MatcherError):  # it is tried again aside
                guided.make_mask(masks)
            self._charge(guided, start)

    def _charge(self, guided: Guided, start: float) -> None:
        """Charge a generation's grammar for one token's work, which began at this `thread_time`."""
        assert guided.matcher is not None
        compilation, seconds = guided.matcher.compilation, time.thread_time() - start
        debt = compilation.debt + seconds - _ALLOWANCE
        compilation.debt = min(debt, 2 * _MAX_DEBT) if debt > 0 else 0
        footprint = compilation.footprint
        footprint.uncounted += seconds
        if footprint.uncounted > footprint.interval:
            footprint.update(guided.matcher.counters)
            self._known.recount(compilation)

    def _put(self, key: Key, matcher: Matcher) -> None:
        self._known.put(key, matcher, len(self.vocab) // 8)


def _compile(index: Index, grammar: bytes) -> Matcher:
    start = time.thread_time()
    matcher = Matcher(index, grammar)
    matcher.compilation.footprint = Footprint(time.thread_time() - start)
    return matcher


def _is_slow(guided: Guided) -> bool:
    """Whether its next token may take long: it has to compile, or its grammar is in debt."""
    compilation = guided.matcher and guided.matcher.compilation
    return not compilation or compilation.is_broken or compilation.debt > _MAX_DEBT


def _wait_unless_stuck(worker: Worker, batch: WorkList) -> None:
    """Wait until a worker ends, or has been on one piece for `_PATIENCE`."""
    pieces, since = 0, 0.0
    while worker.is_alive() and not (pieces and time.monotonic() - since > _PATIENCE):
        worker.join(_PATIENCE / 8)
        if batch.pieces != pieces:
            pieces, since = batch.pieces, time.monotonic()
