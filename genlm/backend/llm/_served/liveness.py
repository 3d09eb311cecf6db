"""Tells a silent peer from a busy one.

Both sides send an unasked-for pong at every tick, and any bytes that arrive count as a sign of
life. The library's own keep-alive would give up on a pong that waits behind a large message.
"""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator

from websockets.asyncio.connection import Connection
from websockets.exceptions import ConnectionClosed

TICK_SECONDS = 2.0

# The library's own log would show the token, and a traceback for each stray HTTP request.
QUIET_LOG = logging.Logger("genlm.backend.websockets", logging.CRITICAL)


class Listening(Connection):
    """A connection that counts the ticks since it last received anything.

    Ticks are counted, not seconds, so that a pause of our own process is not held against the peer.
    """

    tick_seconds = TICK_SECONDS
    silent_ticks = 0

    def data_received(self, data: bytes) -> None:
        self.silent_ticks = 0
        super().data_received(data)

    async def ticks(self) -> AsyncIterator[None]:
        beat: asyncio.Task[None] | None = None
        try:
            while True:
                await asyncio.sleep(self.tick_seconds)
                if beat is None or beat.done():  # it waits while the peer is not reading
                    beat = asyncio.create_task(self._beat())
                self.silent_ticks += 1
                yield
        finally:
            if beat is not None:
                beat.cancel()

    async def _beat(self) -> None:
        with contextlib.suppress(ConnectionClosed):
            await self.pong()
