"""Finds the lexemes that would keep the lexer from ending another where the grammar needs it."""

import itertools
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from .. import characters
from .. import expressions as ex
from ..automata import Automata
from ..characters import CharSet
from ..expressions import Expr, Lexeme
from ..time_limit import check_time
from .keywords import without_look_alikes
from .places import Graph
from .words import continuations, words_of

Rivals = dict[Lexeme, CharSet]  # lexemes that may end, each with the characters that may follow it

_MAX_STATES = 5000  # of two lexemes together. Past that, the worst is assumed.
_FEW_OUTLINES = 24
_MAX_COUNT = 4  # an outline takes a repeat with larger bounds as unbounded


class _Meeting(NamedTuple):
    """What can happen when two lexemes read the same text."""

    is_shared: bool  # both may hold it
    overruns: CharSet  # the second may go on with these where the first may end


class ClashFinder:
    def __init__(self, automata: Automata) -> None:
        self._automata = automata
        self._meetings: dict[tuple[Expr, Expr, bool], _Meeting] = {}
        self._outlines: dict[Expr, Expr] = {}

    def find(self, root: Expr) -> dict[Lexeme, Rivals]:
        """Each lexeme that has to be cut, and those that it may overrun."""
        graph = Graph(root)
        firsts = [self._first(place.terminal) for place in graph.places]
        starts = zip(graph.places, firsts, strict=True)
        following = graph.gather([without_look_alikes(p.terminal, f) for p, f in starts])
        if self._has_few_and_safe_outlines(graph, following):
            return {}
        uses = _Uses(graph, firsts)
        beside = self._side_by_side(graph, uses)
        met: defaultdict[tuple[Lexeme, CharSet], int] = defaultdict(int)
        for ending, start, end in graph.places:
            if isinstance(ending, Lexeme) and following[end]:
                met[ending, following[end]] |= beside[start] & uses.related[ending]
        clashes: defaultdict[Lexeme, Rivals] = defaultdict(dict)
        for (ending, after), places in met.items():
            for other in uses.terminals(places):
                assert isinstance(other, Lexeme)
                if not other.is_whole and self._overruns(ending, other, after):
                    clashes[other][ending] = clashes[other].get(ending, 0) | after
        return clashes

    def runs_into(self, first: Expr, second: Expr) -> bool:
        """Whether both are regular, and the first may go on with what starts the second."""
        if not (first.is_regular and second.is_regular):
            return False
        outline = self._outline(first)
        going_on = self._meet(outline, outline, False).overruns
        going_on |= self._automata.first(first) if first.is_nullable else 0
        return bool(going_on & self._automata.first(second))

    def _has_few_and_safe_outlines(self, graph: Graph, following: list[CharSet]) -> bool:
        """Whether nothing would clash even if all lexemes stood side by side, as in JSON."""
        after: defaultdict[Expr, CharSet] = defaultdict(int)
        for terminal, _, end in graph.places:
            if isinstance(terminal, Lexeme):
                after[self._outline(terminal)] |= following[end]
                if len(after) > _FEW_OUTLINES:
                    return False
        followed = [outline for outline in after if after[outline]]
        return not any(self._meet(a, b, False).overruns & after[a] for a in followed for b in after)

    def _side_by_side(self, graph: Graph, uses: "_Uses") -> list[int]:
        """For each node, the places that the lexer may be reading when it starts from there.

        A set of places is an integer, with a bit for each.
        """
        nexts = graph.gather([1 << index for index in range(len(graph.places))])
        leaving = defaultdict(list)
        for index, place in enumerate(graph.places):
            leaving[place.start].append(index)
        beside, handled = [0] * graph.size, [0] * graph.size
        beside[0] = nexts[0]
        rows: dict[int, int] = {}  # what may follow a set of places that have ended together
        # For each terminal: the places that may hold one of its texts, and those not yet compared.
        sharing, unasked = dict.fromkeys(uses.related, 0), dict(uses.related)
        while beside != handled:
            for node in reversed(graph.order):
                if not (new := beside[node] & ~handled[node]):
                    continue
                handled[node] = beside[node]
                for other in graph.skips.get(node, ()):
                    beside[other] |= new
                for index in leaving.get(node, ()):
                    terminal, _, end = graph.places[index]
                    for each in uses.terminals(new & unasked[terminal]):
                        unasked[terminal] &= ~uses.places[each]
                        if self._may_share_a_text(terminal, each):
                            sharing[terminal] |= uses.places[each]
                    together = new & sharing[terminal]
                    if together not in rows:
                        rows[together] = 0
                        for other in _bits(together):
                            rows[together] |= nexts[graph.places[other].end]
                    beside[end] |= rows[together]
        return beside

    def _first(self, terminal: Expr) -> CharSet:
        return self._automata.first(terminal.parts[0]) if terminal.parts else 0

    def _may_share_a_text(self, a: Expr, b: Expr) -> bool:
        if a is b or not (isinstance(a, Lexeme) and isinstance(b, Lexeme)):
            return True
        return self._meet(self._outline(a), self._outline(b), False).is_shared

    def _overruns(self, ending: Lexeme, other: Lexeme, after: CharSet) -> bool:
        if not self._meet(self._outline(ending), self._outline(other), False).overruns & after:
            return False
        return bool(self._meet(ending.parts[0], other.parts[0], ending.is_longest).overruns & after)

    def _meet(self, a: Expr, b: Expr, is_longest: bool) -> _Meeting:
        if (meeting := self._meetings.get(key := (a, b, is_longest))) is None:
            meeting = self._meetings[key] = self._explore(a, b, is_longest)
        return meeting

    def _explore(self, a: Expr, b: Expr, is_longest: bool) -> _Meeting:
        if a is b and isinstance(a, ex.Literal):
            return _Meeting(True, 0)
        if a is b and not is_longest and (words := words_of(a)):
            return _Meeting(True, continuations(words))
        moves = self._automata.moves
        is_shared, overruns, second = False, 0, b
        seen: set[tuple[Expr, Expr]] = set()
        stack = [(a, b)]
        is_bounded = bool(words_of(a) or words_of(b))  # by the number of their letters
        while stack:
            if len(seen) > _MAX_STATES and not is_bounded:
                return _Meeting(True, _alphabet(second))
            left, right = stack.pop()
            for move in moves(left):
                check_time()
                members, a = move
                for others, b in [move] if left is right else moves(right):
                    if not members & others or (a, b) in seen:
                        continue
                    seen.add((a, b))
                    stack.append((a, b))
                    if a.is_nullable:
                        is_shared |= b.is_nullable
                        overruns |= overrunning(a, b, is_longest, self._automata)
        return _Meeting(is_shared, overruns)

    def _outline(self, expr: Expr) -> Expr:
        """An expression that holds at least the same texts, and has few states."""
        if (outline := self._outlines.get(expr)) is None:
            match expr:
                case Lexeme():
                    outline = expr.outline or self._outline(expr.parts[0])
                case ex.Repeat(least, most) if max(least, most or 0) > _MAX_COUNT:
                    outline = ex.repeat(self._outline(expr.parts[0]), min(least, 1))
                case ex.Not() | ex.Shortest() if self._outline(expr.parts[0]) is not expr.parts[0]:
                    is_not = isinstance(expr, ex.Not)
                    outline = ex.ANYTHING if is_not else self._outline(expr.parts[0])
                case _:
                    outline = ex.with_parts(expr, map(self._outline, expr.parts))
            self._outlines[expr] = outline
        return outline


def overrunning(ending: Expr, other: Expr, is_longest: bool, automata: Automata) -> CharSet:
    """The characters that `other` would take, though the lexeme at `ending` may need to end."""
    moves = automata.moves(ending) if is_longest else ()
    extending = sum(members for members, to in moves if to.is_nullable)
    return automata.first(other) & ~(extending if characters.are_many(extending) else 0)


def _alphabet(item: Expr) -> CharSet:
    """At least the characters that its texts hold."""
    members, listed = 0, set[str]()
    for each in ex.walk(item):
        match each:
            case ex.Not():
                return characters.ALL
            case ex.Chars():
                members |= each.members
            case ex.Literal(text):
                listed.update(text)
    return members | characters.of(listed)


class _Uses:
    """Where each terminal is used, and where those are that may read the same text as it."""

    def __init__(self, graph: Graph, firsts: list[CharSet]) -> None:
        self._graph = graph
        self.places: defaultdict[Expr, int] = defaultdict(int)
        for index, place in enumerate(graph.places):
            self.places[place.terminal] |= 1 << index
        by_start: defaultdict[str | None, int] = defaultdict(int)
        by_initials: defaultdict[int, int] = defaultdict(int)
        initials: dict[Expr, int] = {}
        for terminal, places in self.places.items():
            by_start[_fixed_start(terminal)] |= places
            initials[terminal] = _in_brief(firsts[places.bit_length() - 1])
            by_initials[initials[terminal]] |= places
        # Related lexemes may start alike, and the fixed start of one begins that of the other.
        alike = dict(by_initials)
        for a, b in itertools.permutations(by_initials, 2):
            check_time()
            if a & b:
                alike[a] |= by_initials[b]
        related = dict(by_start)
        shorter: list[str] = []
        for start in sorted(each for each in by_start if each is not None):
            while shorter and not start.startswith(shorter[-1]):
                shorter.pop()
            for each in shorter:
                check_time()
                related[start] |= by_start[each]
                related[each] |= by_start[start]
            shorter.append(start)
        self.related = {t: related[_fixed_start(t)] & alike[initials[t]] for t in self.places}

    def terminals(self, places: int) -> Iterator[Expr]:
        while places:
            check_time()
            yield (terminal := self._graph.places[places.bit_length() - 1].terminal)
            places &= ~self.places[terminal]


def _in_brief(members: CharSet) -> int:
    """A set in which one bit stands for all that is not ASCII."""
    return members & characters.ASCII | bool(members >> 128) << 128


def _fixed_start(terminal: Expr) -> str | None:
    """Text that all of a lexeme's texts start with. A token has None."""
    if not isinstance(terminal, Lexeme):
        return None
    (item,) = terminal.parts
    first = item.parts[0] if isinstance(item, ex.Seq) else item
    return first.text if isinstance(first, ex.Literal) else ""


def _bits(number: int) -> Iterator[int]:
    while number:
        check_time()
        yield (index := number.bit_length() - 1)
        number ^= 1 << index
