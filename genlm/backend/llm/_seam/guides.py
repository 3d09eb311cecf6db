"""Does the matchers' work for an engine, so that a slow grammar holds up no other call.

The engine's thread advances a matcher itself, and waits briefly for a step's masks. All other work
is *set aside*: it runs on a thread for that grammar, while the engine goes on without those
generations. That is compiling, replaying an unknown `so_far`, and all for a grammar that is slow.
"""

import contextlib
import functools
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence

from .._grammars.matcher import Matcher, MatcherError
from .._grammars.vocabulary import Index, TokenizerFacts, index_vocabulary
from .guided import Guided, Masks
from .recent import Recent

# In seconds. What a grammar takes for a token beyond the allowance adds to its debt.
_ALLOWANCE, _MAX_DEBT = 0.002, 0.05
_PATIENCE = 0.1  # how long a step waits for one mask
_DEADLINE = 5  # to compile, or for one token
_MAX_TASKS = 32


class _Task:
    """A thread that does some work for each of some generations. The work yields as it advances."""

    def __init__(self, items: Iterable[Guided], work: Callable[[Guided], Iterator[None]]) -> None:
        self.items = list(items)
        self.current: Guided | None = None
        self._left = deque(self.items)
        self._lock = threading.Lock()  # over `current` and `_left`
        self._advanced_at = math.inf
        self.thread = threading.Thread(target=self._run, args=[work], name="genlm-grammar")
        self.thread.daemon = True
        self.thread.start()

    def is_stuck(self, seconds: float) -> bool:
        return time.monotonic() - self._advanced_at > seconds and self.thread.is_alive()

    def take_rest(self) -> list[Guided]:
        """Take back the generations that it has not begun."""
        with self._lock:
            rest, self._left = list(self._left), deque()
        return rest

    def _run(self, work: Callable[[Guided], Iterator[None]]) -> None:
        while True:
            with self._lock:
                if not self._left:
                    return
                guided = self.current = self._left.popleft()
            try:
                for _ in work(guided):
                    self._advanced_at = time.monotonic()
                    if guided.is_dropped or guided.error is not None:
                        break
            except BaseException as error:  # noqa: BLE001 - raised in the generation's caller
                guided.error = f"the grammar could not be matched: {error!r}"


class Guides:
    """Plans the steps of generations under grammars. Call it from the engine's thread."""

    def __init__(self) -> None:
        self.vocab: Sequence[bytes] = ()
        self.facts: TokenizerFacts | None = None  # set before the first generation
        self._index: Index | None = None
        self._index_lock = threading.Lock()
        self._matchers: Recent[Matcher] = Recent()  # by `Guided.key`. These are only ever copied.
        self._ready: list[Guided] = []
        self._waiting: dict[bytes, list[Guided]] = {}  # by grammar, as are the tasks
        self._tasks: dict[bytes, list[_Task]] = {}

    @property
    def has_work(self) -> bool:
        return bool(self._ready or self._waiting or self._tasks)

    def advance(self, guided: Guided) -> None:
        """Plan a generation's next step, now or aside. `take_ready` then returns it."""
        if guided.matcher is None:
            guided.matcher = self._copy_known(guided.key)
        if not (guided.is_late or guided.op.grammar in self._tasks or _is_slow(guided)):
            start = time.thread_time()
            try:
                for _ in guided.catch_up():
                    pass
                guided.plan()
            except MatcherError:
                pass  # it is tried again aside
            else:
                _charge(guided, start)
                self._ready.append(guided)
                return
        self._waiting.setdefault(guided.op.grammar, []).append(guided)

    def take_ready(self) -> list[Guided]:
        """The generations that now have a planned step or an error. One may come twice."""
        for grammar, tasks in list(self._tasks.items()):
            tasks[:] = [task for task in tasks if not self._has_ended(task)]
            if not tasks:
                del self._tasks[grammar]
        for grammar in list(self._waiting):
            if grammar not in self._tasks and len(self._tasks) < _MAX_TASKS:
                work = functools.partial(self._work_aside, {}, {})
                self._tasks[grammar] = [_Task(self._waiting.pop(grammar), work)]
        ready, self._ready = self._ready, []
        return ready

    def wait(self, seconds: float) -> None:
        """Give the work that is set aside a moment. For an engine that has nothing else to do."""
        if self._tasks and not self._ready:
            next(iter(self._tasks.values()))[0].thread.join(seconds)

    def make_masks(self, generations: Iterable[Guided]) -> None:
        """Make the masks for a step that is under way. A slow grammar's may be left out."""
        left = [guided for guided in generations if guided.mask is None and not guided.is_late]
        work = functools.partial(_make_mask_unless_slow, {})
        while left:
            task = _Task(left, work)
            while task.thread.is_alive() and not task.is_stuck(_PATIENCE):
                task.thread.join(_PATIENCE / 4)
            left, stuck = task.take_rest(), task.current
            if task.thread.is_alive() and stuck is not None:
                task.items = []  # they come back through `advance`
                self._tasks.setdefault(stuck.op.grammar, []).append(task)
                left = [guided for guided in left if guided.op.grammar != stuck.op.grammar]

    def remember(self, guided: Guided) -> None:
        """Keep the matcher of a generation that has ended, for the calls that continue it."""
        if guided.matcher is not None:
            self._put(guided.key, guided.matcher)

    def forget(self) -> None:
        self._matchers = Recent()

    def _has_ended(self, task: _Task) -> bool:
        if not task.thread.is_alive():
            self._ready += task.items
            return True
        if task.is_stuck(_DEADLINE):
            rest, stuck = task.take_rest(), task.current
            assert stuck is not None
            if stuck.matcher is not None:
                stuck.matcher.compilation.is_broken = True  # the thread may hold its lock
            for guided in stuck, *(each for each in rest if each.key == stuck.key):
                guided.error = f"the grammar is too slow: over {_DEADLINE} s for one token"
            self._ready += task.items[: len(task.items) - len(rest)]
            if rest:
                self._waiting.setdefault(stuck.op.grammar, []).extend(rest)
            return True
        self._ready += [guided for guided in task.items if guided.error is not None]
        return False

    def _work_aside(
        self, masks: Masks, errors: dict[tuple[bytes, bytes], str], guided: Guided
    ) -> Iterator[None]:
        """Plan a generation's step, and make its mask. The first two arguments are the task's."""
        with self._index_lock:
            assert self.facts is not None
            index = self._index = self._index or index_vocabulary(self.vocab, self.facts)
        key, grammar = guided.key, guided.op.grammar
        guided.error = guided.error or errors.get(key)
        yield
        try:
            if guided.matcher is None or guided.matcher.compilation.is_broken:
                guided.matcher = self._copy_known(key) or self._copy_known((grammar, b""))
            if guided.matcher is None:
                guided.matcher = Matcher(index, grammar)
                self._put((grammar, b""), guided.matcher.copy())
            yield from self._prepare(guided, masks)
        except MatcherError:
            # Other texts may have used up a limit of the shared lexer, so try one of its own.
            try:
                yield
                guided.matcher = Matcher(index, grammar)
                yield from self._prepare(guided, masks)
            except MatcherError as error:
                guided.error = errors[key] = f"the grammar cannot be used on this text: {error}"

    def _prepare(self, guided: Guided, masks: Masks) -> Iterator[None]:
        assert guided.matcher is not None
        before = guided.matcher.length
        yield
        yield from guided.catch_up()
        if guided.matcher.length > before + 1 and guided.error is None:
            self._put(guided.key, guided.matcher.copy())
        start = time.thread_time()
        guided.plan()
        guided.make_mask(masks)
        _charge(guided, start)

    def _copy_known(self, key: tuple[bytes, bytes]) -> Matcher | None:
        known = self._matchers.get(key)
        return None if known is None or known.compilation.is_broken else known.copy()

    def _put(self, key: tuple[bytes, bytes], matcher: Matcher) -> None:
        # Roughly: a mask, a copy of the grammar, and the parser's state for each token.
        size = len(self.vocab) // 8 + 2 * len(key[0]) + 200 * matcher.length + 4096
        self._matchers.put(key, matcher, size)


def _is_slow(guided: Guided) -> bool:
    """Whether its next token may take long: it has to compile, or its grammar is in debt."""
    compilation = guided.matcher and guided.matcher.compilation
    return not compilation or compilation.is_broken or compilation.debt > _MAX_DEBT


def _charge(guided: Guided, start: float) -> None:
    """Charge a generation's grammar for one token's work, which began at this `thread_time`."""
    assert guided.matcher is not None
    compilation = guided.matcher.compilation
    debt = compilation.debt + time.thread_time() - start - _ALLOWANCE
    compilation.debt = min(debt, 2 * _MAX_DEBT) if debt > 0 else 0


def _make_mask_unless_slow(masks: Masks, guided: Guided) -> Iterator[None]:
    yield
    if not _is_slow(guided):
        start = time.thread_time()
        with contextlib.suppress(MatcherError):  # it is tried again aside
            guided.make_mask(masks)
        _charge(guided, start)
