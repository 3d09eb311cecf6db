"""Reads a regular expression as an automaton, whose states are expressions too.

The state after a character is the expression for what may follow it: Brzozowski's derivative.
States are made only when they are reached.
"""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import TypeVar

from . import characters
from . import expressions as ex
from .characters import CharSet
from .expressions import Expr
from .time_limit import check_time

Move = tuple[CharSet, Expr]
T = TypeVar("T", bound=Hashable)


def partition(labelled: Iterable[tuple[CharSet, T]]) -> list[tuple[CharSet, list[T]]]:
    """Cut overlapping sets into disjoint ones, each with the labels of the sets that hold it."""
    equal: dict[CharSet, list[T]] = {}
    for members, label in labelled:
        equal.setdefault(members, []).append(label)
    cells: list[tuple[CharSet, list[T]]] = []
    covered = 0
    for members, labels in equal.items():
        for index in range(len(cells) if members & covered else 0):
            check_time()
            cell, earlier = cells[index]
            if shared := cell & members:
                cells[index] = shared, earlier + labels
                if shared != cell:
                    cells.append((cell & ~members, earlier))
        if members & ~covered:
            cells.append((members & ~covered, labels))
        covered |= members
    return cells


class Automata:
    """Finds the moves of regular expressions, and keeps them for as long as it lives."""

    def __init__(self) -> None:
        self._moves: dict[Expr, Sequence[Move]] = {}
        self._after: dict[tuple[Expr, str], Expr] = {}

    def __len__(self) -> int:
        return len(self._moves) + len(self._after)

    def moves(self, state: Expr) -> Sequence[Move]:
        """Disjoint sets of first characters, each with what may follow them."""
        if (moves := self._moves.get(state)) is None:
            merged: dict[Expr, CharSet] = {}
            for members, target in self._find_moves(state):
                if members and target is not ex.NOTHING:
                    merged[target] = merged.get(target, 0) | members
            moves = self._moves[state] = [(members, to) for to, members in merged.items()]
        return moves

    def first(self, state: Expr) -> CharSet:
        """The characters that its texts may start with."""
        return sum(members for members, _ in self.moves(state))

    def ends(self, state: Expr, text: str, start: int = 0) -> Iterator[int]:
        """Each `end` for which the expression holds `text[start:end]`."""
        for end in range(start, len(text)):
            if state.is_nullable:
                yield end
            key = state, text[end]
            if (after := self._after.get(key)) is None:
                bit = characters.of(text[end])
                after = next((to for members, to in self.moves(state) if members & bit), ex.NOTHING)
                self._after[key] = after
            if (state := after) is ex.NOTHING:
                return
        if state.is_nullable:
            yield len(text)

    def is_empty(self, expr: Expr, max_states: int = 500) -> bool:
        """Whether it surely holds no text. After `max_states`, the answer is no."""
        seen, stack = {expr}, [expr]
        while stack:
            if (state := stack.pop()).is_nullable or len(seen) > max_states:
                return False
            new = [to for _, to in self.moves(state) if to not in seen]
            seen.update(new)
            stack += new
        return True

    def _find_moves(self, state: Expr) -> Iterable[Move]:
        parts = state.parts
        match state:
            case ex.Chars(members):
                return [(members, ex.EMPTY)]
            case ex.Literal(text):
                return [(characters.of(text[0]), ex.literal(text[1:]))]
            case ex.Seq():
                moves: list[Move] = []
                for index, part in enumerate(parts):
                    moves += self._followed_by(part, parts[index + 1 :])
                    if not part.is_nullable:
                        break
                return _joined(moves)
            case ex.Alt():
                return _joined([move for part in parts for move in self.moves(part)])
            case ex.Repeat(least, most):
                rest = ex.repeat(parts[0], max(least - 1, 0), most and most - 1)
                return self._followed_by(parts[0], [rest])
            case ex.And():
                cells = partition(move for part in parts for move in self.moves(part))
                return [(cell, ex.and_(*to)) for cell, to in cells if len(to) == len(parts)]
            case ex.Not():
                others = ~self.first(parts[0]), ex.ANYTHING
                return [*((cell, ex.not_(to)) for cell, to in self.moves(parts[0])), others]
            case ex.Shortest():
                return [(cell, ex.shortest(to)) for cell, to in self.moves(parts[0])]
        assert isinstance(state, ex.Native)
        return self.moves(parts[0])

    def _followed_by(self, head: Expr, rest: Sequence[Expr]) -> list[Move]:
        # Each option gets its own copy of the rest, so that equal states are also alike in form.
        return [
            (members, ex.alt(*(ex.seq(option, *rest) for option in ex.parts_as(ex.Alt, to))))
            for members, to in self.moves(head)
        ]


def _joined(moves: Sequence[Move]) -> list[Move]:
    return [(cell, ex.alt(*targets)) for cell, targets in partition(moves)]
