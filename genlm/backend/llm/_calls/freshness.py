"""Finds out whether cached rows are still those of the model, once for many calls."""

import contextvars
import itertools
import weakref
from collections.abc import Awaitable, Callable

from .._schedule.call import Call

LaterCount = Callable[[], Awaitable[int]]  # gives a count that has been taken or asked for already

# Set on an engine's thread, where a `CustomLM` may ask other models.
_asker: contextvars.ContextVar["weakref.ref[Freshness] | None"] = contextvars.ContextVar(
    "asker", default=None
)


class Freshness:
    """Checks a model that can change unannounced, and the models that its rows are made from.

    A check vouches for every call that was made before it began. Any thread may use this.

    Args:
        outdate_rows: Drops the cached rows, as being those of another model.

    Attributes:
        catch_up: Looks at the model, and drops what has been cached if it has changed.
        ask_server: For a served model, asks for the server's `count_updates`, without waiting.
        updates: Goes up when this process sees the weights change, or those of a source.
        epoch: Goes up when the row cache is cleared.
        valid_from: Calls of earlier epochs may hold rows of a model that had changed by then.
    """

    def __init__(self, outdate_rows: Callable[[], None]) -> None:
        self.catch_up: Callable[[], None] | None = None
        self.ask_server: Callable[[], LaterCount] | None = None
        self.updates = self.epoch = self.valid_from = 0
        self._outdate_rows = outdate_rows
        # For each source, the epoch of the rows that it gave, and its `updates` by then.
        self._sources: dict[weakref.ref[Freshness], tuple[int, int]] = {}
        self._clock = itertools.count(1)
        self._checked_at = 0

    @property
    def needs_checks(self) -> bool:
        return self.catch_up is not None or bool(self._sources)

    def claim_thread(self) -> None:
        """From now on, a model that this thread asks is a source of this one's rows."""
        _asker.set(weakref.ref(self))

    def note(self, call: Call) -> None:
        """Take note of a call that has just been made."""
        call.made_at = next(self._clock)
        if (reference := _asker.get()) and (asker := reference()) and asker is not self:
            asker._sources.setdefault(weakref.ref(self), (call.epoch, self.updates))

    def count_updates(self) -> LaterCount:
        """Take a count that goes up when the weights change. It comes before any later call."""
        if self.ask_server is not None:
            return self.ask_server()
        self.check()
        count = self.updates

        async def give() -> int:
            return count

        return give

    def check_for(self, calls: list[Call]) -> None:
        """Check, unless that has been done since these calls were made."""
        if self.needs_checks and any(call.made_at > self._checked_at for call in calls):
            self.check()

    def check(self, dependants: tuple["Freshness", ...] = ()) -> None:
        began = next(self._clock)
        if (catch_up := self.catch_up) is not None:
            catch_up()
        for reference, (epoch, updates) in self._sources.copy().items():
            if (source := reference()) is None:
                self._sources.pop(reference, None)
            elif source not in dependants:  # two models may ask each other
                source.check((*dependants, self))
                now = source.epoch, source.updates
                # Another client may have updated a server, and to ask it would block the caller.
                if now != (epoch, updates) or source.ask_server is not None:
                    self._outdate_rows()
                    self.updates += now[1] != updates
                    self._sources[reference] = now
        self._checked_at = began
