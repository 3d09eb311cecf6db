"""Makes the `_sync` version of an `async` method."""

import contextvars
import functools
from collections.abc import Callable, Coroutine
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")

# If set, the batcher blocks its thread rather than suspend the coroutine.
is_blocking: contextvars.ContextVar[bool] = contextvars.ContextVar("is_blocking", default=False)


def blocking(method: Callable[P, Coroutine[object, None, T]]) -> Callable[P, T]:
    """Wrap a coroutine function so that it runs without an event loop.

    It may await only the batcher and the judge, which then block the thread and never suspend it.
    """

    def run(*args: P.args, **kwargs: P.kwargs) -> T:
        is_blocking.set(True)
        try:
            method(*args, **kwargs).send(None)
        except StopIteration as end:
            result: T = end.value
            return result
        raise RuntimeError(f"{method.__name__} needs an event loop")

    @functools.wraps(method)
    def twin(*args: P.args, **kwargs: P.kwargs) -> T:
        return contextvars.copy_context().run(run, *args, **kwargs)  # the flag cannot outlive this

    twin.__name__, twin.__qualname__ = f"{method.__name__}_sync", f"{method.__qualname__}_sync"
    twin.__doc__ = f"`{method.__name__}`, blocking."
    return twin
