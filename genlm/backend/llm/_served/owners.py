"""Keeps each client's adapters apart on the server, and drops them when their owner has gone.

An *owner* is a `RemoteLM` with all its copies, which name one random id when they connect. All of
this runs on the server's event loop.
"""

import asyncio
from collections import Counter

from .._calls.adapters import AdapterRegistry
from .protocol import KEEP_SECONDS, SHARED

_MAX_ABSENT = 64  # owners whose adapters are kept; those that left first are dropped early


class Owners:
    def __init__(self, shared: AdapterRegistry) -> None:
        self._registries = {SHARED: shared}
        self._connections: Counter[str] = Counter()
        self._absent: dict[str, asyncio.TimerHandle] = {}  # in order of leaving

    def join(self, owner: str) -> AdapterRegistry:
        """The adapters of a new connection. Call `leave` when it ends."""
        if (timer := self._absent.pop(owner, None)) is not None:
            timer.cancel()
        if owner not in self._registries:
            self._registries[owner] = self._registries[SHARED].sibling()
        self._connections[owner] += 1
        return self._registries[owner]

    def leave(self, owner: str, may_return: bool) -> None:
        self._connections[owner] -= 1
        if self._connections[owner] or owner == SHARED:
            return
        del self._connections[owner]
        if not (may_return and self._registries[owner].names):
            self._drop(owner)
            return
        self._absent[owner] = asyncio.get_running_loop().call_later(KEEP_SECONDS, self._drop, owner)
        if len(self._absent) > _MAX_ABSENT:
            self._drop(next(iter(self._absent)))

    def close(self) -> None:
        for owner in list(self._absent):
            self._drop(owner)

    def _drop(self, owner: str) -> None:
        if (timer := self._absent.pop(owner, None)) is not None:
            timer.cancel()
        self._registries.pop(owner).clear()
