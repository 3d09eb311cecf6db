"""Shares a few threads or processes among callers who each need work done on grammars."""

from collections.abc import Collection, Hashable

Turn = tuple[Hashable, bytes]  # a caller, and a grammar's source


class Turns:
    """Decides whose work starts next. It has no lock of its own.

    Every other turn goes to the callers in rotation, so that nobody starves. The rest go to the
    shortest source, so that a cheap grammar passes. A grammar has one turn at a time.

    Args:
        few: How many turns run at once.
        most: Up to this many run for callers that have none, since a compile cannot be paused.
    """

    def __init__(self, few: int, most: int) -> None:
        self._few, self._most = few, most
        self._running: set[Turn] = set()
        self._by_caller: dict[Hashable, dict[Turn, None]] = {}  # the next in rotation first
        self._by_size: list[dict[Turn, None]] = [{} for _ in range(64)]  # by bits in the length
        self._is_for_shortest = False

    @property
    def has_waiting(self) -> bool:
        return bool(self._by_caller)

    def add(self, turn: Turn) -> None:
        """Ask for a turn. One that is waiting already keeps its place."""
        self._by_caller.setdefault(turn[0], {})[turn] = None
        self._by_size[len(turn[1]).bit_length()][turn] = None

    def discard(self, turn: Turn) -> None:
        """Forget a turn, if it is waiting."""
        if turn in (own := self._by_caller.get(turn[0], {})):
            del own[turn], self._by_size[len(turn[1]).bit_length()][turn]
            if not own:
                del self._by_caller[turn[0]]

    def take(self, in_use: Collection[bytes] = ()) -> Turn | None:
        """The turn to start now, if any, apart from these grammars'. It runs until `end`."""
        running = self._running
        if len(running) >= self._most:
            return None
        served = {caller for caller, _ in running} if len(running) >= self._few else set()
        busy = {*in_use, *(grammar for _, grammar in running)}
        queues = (own for caller, own in self._by_caller.items() if caller not in served)
        turn = next((each for own in queues for each in own if each[1] not in busy), None)
        if turn is None:
            return None
        self._is_for_shortest = not self._is_for_shortest
        if self._is_for_shortest:
            waiting = (each for alike in self._by_size for each in alike)
            turn = next(each for each in waiting if each[0] not in served and each[1] not in busy)
        self._by_caller[turn[0]] = self._by_caller.pop(turn[0])
        self.discard(turn)
        running.add(turn)
        return turn

    def end(self, turn: Turn) -> None:
        self._running.remove(turn)
