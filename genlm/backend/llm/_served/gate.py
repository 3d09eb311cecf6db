"""Keeps an update of the weights from falling inside a client's call.

A server's model sees only single queries, and a large call sends those in many messages. Its client
is *mid-call* from the first of those messages to the last. An update waits until no client is. In
that time other such calls wait, but those that come in one message go on. A call is also unfinished
while some of its queries wait for a grammar's trial. All of this runs on the server's event loop.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Hashable
from typing import Protocol


class Sender(Protocol):
    """A client's session, as the gate sees it."""

    def ask_to_finish(self) -> None:
        """Tell the client to begin no call until it has sent the whole of those it has begun."""

    def start_queries(self) -> None:
        """Start the queries that have arrived, if `lets_in` allows it."""


class UpdateGate:
    def __init__(self) -> None:
        self._mid_call: set[Sender] = set()
        self._holders: set[Hashable] = set()
        self._kept_out: dict[Sender, None] = {}  # in order of arrival
        self._one_at_a_time = asyncio.Lock()
        self._has_left = asyncio.Event()
        self._has_update = self._is_closed = False

    def lets_in(self, sender: Sender, has_more: bool, needs_trials: bool) -> bool:
        """Whether a client's queries may start now. If not, it is called again after the update."""
        must_wait = self._is_closed or (self._has_update and (has_more or needs_trials))
        if must_wait and sender not in self._mid_call:
            self._kept_out[sender] = None
            return False
        if has_more:
            self._mid_call.add(sender)
        else:
            self.forget(sender)
        return True

    def hold(self, holder: Hashable) -> None:
        """Keep updates waiting until `release`, for queries that were let in but cannot start."""
        self._holders.add(holder)

    def release(self, holder: Hashable) -> None:
        self._holders.discard(holder)
        self._has_left.set()

    def waits_for(self, sender: Sender) -> bool:
        return self._has_update and sender in self._mid_call

    def forget(self, sender: Sender) -> None:
        self._mid_call.discard(sender)
        self._kept_out.pop(sender, None)
        self._has_left.set()

    @contextlib.asynccontextmanager
    async def closed(self) -> AsyncIterator[None]:
        """Wait until no client is mid-call, and then let no query in until the block ends."""
        async with self._one_at_a_time:
            self._has_update = True
            try:
                for sender in self._mid_call:
                    sender.ask_to_finish()
                while self._mid_call or self._holders:
                    self._has_left.clear()
                    await self._has_left.wait()
                self._is_closed = True
                yield
            finally:
                self._has_update = self._is_closed = False
                kept_out, self._kept_out = self._kept_out, {}
                for sender in kept_out:
                    asyncio.get_running_loop().call_soon(sender.start_queries)
                await asyncio.sleep(0)  # they go ahead of the next update
