"""An event loop for the async potentials of a blocking call, which has none itself."""

import asyncio
import contextvars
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
            loop = runner.get_loop()
            with ThreadPoolExecutor(1, "genlm-potential") as pool:
                future = pool.submit(work)
                try:
                    return future.result()
                finally:
                    if not future.done():  # after Ctrl-C, the pool must not wait for the potential
                        loop.call_soon_threadsafe(_cancel_tasks)
        return work()


def _cancel_tasks() -> None:
    for task in asyncio.all_tasks():
        task.cancel()
