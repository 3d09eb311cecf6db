"""The ways to read a text under budgets, and how more bytes change them."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from ..cursor import Cursor
from ..vocabulary import Index
from .header import Budget
from .searches import Searches
from .utf8 import Characters, state_after

_by_index = weakref.WeakKeyDictionary[Index, tuple[Characters, Searches]]()


class Outside(NamedTuple):
    """The text ends outside free text, where llguidance follows it."""

    number: int  # of the last free text, or 0
    cursor: Cursor | None = None  # None right after that, as all texts share the cursor there
    tokens: tuple[int, ...] = ()  # that the cursor has yet to take


class Inside(NamedTuple):
    """The text ends in free text."""

    number: int
    left: int  # how many more tokens may hold some of it
    begun: bytes = b""  # the longest start of `until` that it ends with
    state: bytes = b""  # of its last character


class Closing(NamedTuple):
    """The budget is spent, and the rest of `until` is due."""

    number: int
    rest: bytes


Reading = Outside | Inside | Closing
# A reading, and how many bytes lead to it. With None it has taken them all, and is final.
_Step = tuple[Reading, int | None]


class Reader:
    """Advances readings, and changes none. All texts in one grammar share it, on any thread."""

    def __init__(self, index: Index, budgets: Sequence[Budget], start: Cursor) -> None:
        self.index, self.budgets = index, dict(enumerate(budgets, 1))
        if index not in _by_index:
            _by_index[index] = Characters(index.texts), Searches(index.texts)
        self.characters, self.searches = _by_index[index]
        # For 0 and each free text: those that may be next, with the bytes that may precede them.
        self.next = [
            {
                later: each.after[number]
                for later, each in self.budgets.items()
                if number in each.after
            }
            for number in range(len(budgets) + 1)
        ]
        # What follows a free text does not depend on what came before it, so the first text to
        # reach it leaves a cursor for all. A mask releases the GIL, so it is made on a copy.
        self._shared = {0: start}
        start.forced_bytes()  # its first call at a position may make a mask
        self._first_bytes: dict[int, frozenset[int]] = {}

    def cursor_of(self, reading: Outside) -> Cursor:
        return reading.cursor or self._shared[reading.number]

    def after(
        self, readings: Iterable[Reading], text: bytes, token: int | None = None
    ) -> Iterator[Reading]:
        """The readings after one more token, which has this text, or b"" if it is special.

        Given neither, these are the readings that the same text also has.
        """
        return (each for each, at in self._steps(readings, text, token) if at is None)

    def allows(self, readings: Iterable[Reading], text: bytes) -> bool:
        """Whether a token may start with this text."""
        return any(at in (None, len(text)) for _, at in self._steps(readings, text, None))

    def _steps(
        self, readings: Iterable[Reading], text: bytes, token: int | None
    ) -> Iterator[_Step]:
        # A special token counts as one byte here, which is behind the readings that it leads to.
        size = len(text) or int(token is not None)
        left = [(reading, 0) for reading in readings]
        seen = set(left)
        while left:
            reading, at = left.pop()
            if isinstance(reading, Inside):
                steps = self._from_inside(reading, text[at:])
            elif isinstance(reading, Outside):
                steps = self._from_outside(reading, text[at:], None if at else token)
            else:
                steps = _from_closing(reading, text[at:])
            for following, count in steps:
                if count is None:
                    yield following, None
                elif (step := (following, at + count if text else size)) not in seen:
                    seen.add(step)
                    left.append(step)
                    yield step

    def _from_outside(self, reading: Outside, text: bytes, token: int | None) -> Iterator[_Step]:
        cursor, index = self.cursor_of(reading), self.index
        whole = index.in_bytes(text) if token is None else [token]
        if cursor.count_allowed(whole) == len(whole):
            yield Outside(reading.number, reading.cursor, tuple(whole)), None
        for number, last_bytes in self.next[reading.number].items():
            for end in range(len(text) + 1):
                if 0 < end < len(text) and text[end - 1] not in last_bytes:
                    continue
                tokens = whole if end == len(text) else index.in_bytes(text[:end])
                if (inside := self.enter(cursor, tokens, number)) is not None:
                    yield inside, end

    def enter(self, cursor: Cursor, tokens: list[int], number: int) -> Inside | None:
        """The reading at the start of a free text, if that may follow these tokens."""
        index = self.index
        tokens = [*tokens, index.marks[number - 1]]
        if cursor.count_allowed(tokens) < len(tokens):
            return None
        if number not in self._shared:
            cursor = cursor.copy()
            cursor.take_allowed(tokens)
            is_free = any(cursor.count_allowed([index.marks[n - 1]]) for n in self.next[number])
            allowed = (
                b for b in range(256) if is_free or cursor.count_allowed([index.byte_ids[b]])
            )
            self._first_bytes[number] = frozenset(allowed)
            cursor.forced_bytes()
            self._shared[number] = cursor
        return Inside(number, self.budgets[number].max_tokens)

    def _from_inside(self, reading: Inside, text: bytes) -> Iterator[_Step]:
        number, left, begun, state = reading
        budget = self.budgets[number]
        until = budget.until
        if not budget.is_closed:
            yield from self._open_ends(reading, text if left else b"")
        if not (left and (text or self.characters.can_finish(state, min(left, 3)))):
            if budget.is_closed:
                yield from ((Closing(number, rest), 0) for rest in _rests(until, begun, state))
        elif not text:
            yield reading, None
        elif until and (at := (begun + text).find(until)) >= 0:
            end = at + len(until) - len(begun)
            if budget.is_closed and state_after(state, text[:end]) == b"":
                yield Outside(number), end
        elif (after := state_after(state, text)) is not None:
            yield Inside(number, left - 1, _begun(until, begun + text), after), len(text)

    def _open_ends(self, reading: Inside, text: bytes) -> Iterator[_Step]:
        """Where a free text that no `until` closes may end: here, or inside a token."""
        number, _, begun, state = reading
        budget, first_bytes = self.budgets[number], self._first_bytes[number]
        if text and first_bytes.isdisjoint(text):
            return
        for end in [i for i, byte in enumerate(text) if byte in first_bytes] if text else [0]:
            holds_until = budget.until and budget.until in begun + text[:end] + budget.head
            if not holds_until and state_after(state, text[:end]) == b"":
                yield Outside(number), end


def _from_closing(reading: Closing, text: bytes) -> Iterator[_Step]:
    number, rest = reading
    if text.startswith(rest):
        yield Outside(number), len(rest)
    elif rest.startswith(text):
        yield Closing(number, rest[len(text) :]), None


def _begun(until: bytes, text: bytes) -> bytes:
    """The longest start of `until` that a text ends with."""
    at = text.find(until[0]) if until else -1
    while at >= 0 and not until.startswith(text[at:]):
        at = text.find(until[0], at + 1)
    return text[at:] if at >= 0 else b""


def _rests(until: bytes, begun: bytes, state: bytes) -> Iterator[bytes]:
    """Each end of `until` that may close a free text. The first `until` must be that one."""
    for count in range(bool(state), len(begun) + 1):
        if (begun + until[count:]).find(until) == len(begun) - count:
            yield until[count:]
