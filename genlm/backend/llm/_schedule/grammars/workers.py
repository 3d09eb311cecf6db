"""The threads on which an engine runs llguidance, and the batches of work that they do."""

import contextlib
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator

from .guided import Guided

Work = Callable[[Guided], Iterator[None]]  # it yields before each piece, such as a token's

_EXIT_SECONDS = 10  # a backstop, since a piece takes no more CPU time than the grammar's trial


class Worker(threading.Thread):
    """A thread that the program's exit waits for, until its present piece of work is done.

    If it came back from llguidance into an interpreter that is ending, the process would crash.
    """

    is_exiting = False

    def __init__(self, target: Callable[[], object]) -> None:
        super().__init__(target=target, name="genlm-grammar", daemon=True)
        self._clock: int | None = None

    def run(self) -> None:
        if hasattr(time, "pthread_getcpuclockid"):
            self._clock = time.pthread_getcpuclockid(threading.get_ident())
        super().run()

    def cpu_seconds(self) -> float:
        """Its CPU time. macOS and Windows do not tell that, so there it is the process's."""
        if self._clock is None:
            return time.process_time()
        try:
            return time.clock_gettime(self._clock)
        except OSError:  # it has just ended
            return 0


class WorkList:
    """Some work to do for each of some generations. One worker at a time runs it."""

    def __init__(self, items: Iterable[Guided], work: Work) -> None:
        self.begun: list[Guided] = []  # the last one is being worked on
        self.left = deque(items)
        self.failed: list[Guided] = []
        self.pieces = 0  # how many have been begun
        self._work = work
        self._steps: Iterator[None] | None = None
        self._lock = threading.Lock()  # over `begun` and `left`

    def run(self, must_pause: Callable[[], bool] = bool) -> bool:
        """Go on with the work, and return whether it is all done."""
        while True:
            if self._steps is None:
                with self._lock:
                    if not self.left:
                        return True
                    self.begun.append(self.left.popleft())
                self._steps = self._work(self.begun[-1])
            guided = self.begun[-1]
            try:
                for _ in self._steps if _is_wanted(guided) else ():
                    self.pieces += 1
                    if not _is_wanted(guided):
                        break
                    if must_pause():
                        return False
            except BaseException as error:  # noqa: BLE001 - raised in the generation's caller
                guided.error = f"the grammar could not be matched: {error!r}"
            self._steps = None
            if guided.error is not None:
                self.failed.append(guided)

    def take_rest(self) -> list[Guided]:
        """Take back the generations that it has not begun."""
        with self._lock:
            rest, self.left = list(self.left), deque()
        return rest


def _is_wanted(guided: Guided) -> bool:
    if Worker.is_exiting:
        guided.error = "the program is exiting"
    return not guided.is_dropped and guided.error is None


def _live_workers() -> list[Worker]:
    return [each for each in threading.enumerate() if isinstance(each, Worker) and each.is_alive()]


def _wait_for_workers() -> None:
    Worker.is_exiting = True
    deadline = time.monotonic() + _EXIT_SECONDS
    while _live_workers() and time.monotonic() < deadline:
        with contextlib.suppress(KeyboardInterrupt):
            time.sleep(0.005)


# At exit the newest finalizers run first, so this follows those that close the models.
weakref.finalize(Worker, _wait_for_workers)
