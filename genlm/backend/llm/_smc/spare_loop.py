"""An event loop for the async potentials of a blocking call, which has none itself."""

import asyncio
import contextlib
import contextvars
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from .._calls.blocking import is_blocking

T = TypeVar("T")


class SpareLoop:
    """Starts at its first use, and stays the same until `close`.

    It runs on the caller's thread, unless that is inside a loop already, as in a notebook.
    """

    def __init__(self) -> None:
        self._runner: asyncio.Runner | None = None
        self._in_use = threading.Lock()  # an interrupt can leave a thread behind that runs the loop

    def run(self, coroutine: Coroutine[object, None, T]) -> T:
        # With a factory, the runner leaves the thread's current loop alone.
        runner = self._runner = self._runner or asyncio.Runner(loop_factory=asyncio.new_event_loop)
        context = contextvars.copy_context()
        context.run(is_blocking.set, False)
        return self._where_no_loop_runs(runner, lambda: runner.run(coroutine, context=context))

    def close(self) -> None:
        if (runner := self._runner) is not None:
            self._where_no_loop_runs(runner, runner.close)

    def _where_no_loop_runs(self, runner: asyncio.Runner, work: Callable[[], T]) -> T:
        try:
            asyncio.get_running_loop()
        except RuntimeError:
            pass
        else:
            return self._on_another_thread(runner.get_loop(), work)
        return work()

    def _on_another_thread(self, loop: asyncio.AbstractEventLoop, work: Callable[[], T]) -> T:
        is_running = is_given_up = False

        def run() -> T:
            nonlocal is_running
            with self._in_use:
                try:
                    is_running = True
                    if is_given_up:
                        raise asyncio.CancelledError
                    return work()
                finally:
                    is_running = False

        def cancel() -> None:
            for task in asyncio.all_tasks() if is_running else ():
                task.cancel()

        with ThreadPoolExecutor(1, "genlm-potential") as pool:
            try:
                return pool.submit(run).result()
            finally:  # after Ctrl-C, even inside `submit`, nothing may wait for the potential
                is_given_up = True
                if is_running:
                    with contextlib.suppress(RuntimeError):  # the work was to close the loop
                        loop.call_soon_threadsafe(cancel)
