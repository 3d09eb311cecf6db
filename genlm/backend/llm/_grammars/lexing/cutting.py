"""Writes a lexeme as several shorter ones, with the same texts."""

import functools
import itertools
from collections import defaultdict

from .. import expressions as ex
from ..automata import Automata, partition
from ..characters import CharSet
from ..expressions import Expr, Lexeme
from .clashes import Rivals, overrunning
from .words import cut_words, words_of

_MAX_STATES = 1500
_MAX_SIZE = 100_000

_Rival = tuple[Expr, CharSet, bool]  # its state, what may follow it, and its `is_longest`
_State = tuple[Expr, frozenset[_Rival]]  # of the lexeme and of its rivals, after the same text
# A node's texts, by where they lead: to another node, to a cut with this rest, or to the end.
_Paths = dict[int | Expr | None, Expr]


def cut(lexeme: Lexeme, rivals: Rivals, automata: Automata) -> Expr | None:
    """Cut each text of a lexeme at the first place where it would overrun a rival.

    Texts with no such place stay whole. The result is None if it would be too large.
    """
    (item,) = lexeme.parts
    if words := words_of(item):
        return cut_words(words, rivals, automata)
    if (nodes := _explore(item, rivals, automata)) is None:
        return None
    paths = _from_first_node(nodes)
    if sum(each.size for each in paths.values()) > _MAX_SIZE:
        return None
    last = functools.partial(ex.lexeme, is_longest=lexeme.is_longest)
    options = [last(paths.pop(None, ex.NOTHING))]
    loop = paths.pop(item, ex.NOTHING)  # as a repeat, since right recursion is slow to parse
    for rest, piece in paths.items():
        assert isinstance(rest, Expr)
        options.append(ex.seq(ex.lexeme(piece), last(rest)))
    return ex.seq(ex.repeat(ex.lexeme(loop)), ex.alt(*options))


def in_characters(item: Expr, automata: Automata) -> Expr:
    """A regular expression as a grammar whose lexemes are single characters."""

    @functools.cache
    def lift(expr: Expr) -> Expr:
        match expr:
            case ex.Chars():
                return ex.lexeme(expr)
            case ex.Literal(text):
                return ex.seq(*(ex.lexeme(ex.literal(each)) for each in text))
            case ex.Seq() | ex.Alt() | ex.Repeat():
                return ex.with_parts(expr, map(lift, expr.parts))
        return _as_rules(expr, automata)

    return lift(item)


def _as_rules(start: Expr, automata: Automata) -> Expr:
    """A rule for each state, which holds the texts that lead there."""
    rules, states = {start: ex.Rule("state", ex.EMPTY)}, [start]
    for state in states:
        if len(states) > _MAX_STATES:
            raise ValueError(
                "a pattern that combines several conditions has no clear end, and is too large to "
                "follow without one; put a character after it that it cannot hold"
            )
        for members, target in automata.moves(state):
            if target not in rules:
                rules[target] = ex.Rule("state")
                states.append(target)
            way = ex.seq(rules[state], ex.lexeme(ex.chars(members)))
            rules[target].body = ex.alt(rules[target].body, way)
    return ex.alt(*(rule for state, rule in rules.items() if state.is_nullable))


def _explore(item: Expr, rivals: Rivals, automata: Automata) -> list[_Paths] | None:
    """The automaton of a lexeme beside its rivals, as far as the cuts. Node 0 is its start."""
    alive = frozenset((each.parts[0], after, each.is_longest) for each, after in rivals.items())
    states: list[_State] = [(item, alive)]
    numbers: dict[_State, int] = {}
    nodes: list[_Paths] = []
    for own, alive in states:
        if len(states) > _MAX_STATES:
            return None
        paths: _Paths = {None: ex.EMPTY} if own.is_nullable else {}
        clashing = 0
        for state, after, is_longest in alive if nodes else ():
            if state.is_nullable:
                clashing |= overrunning(state, own, is_longest, automata) & after
        if clashing:
            rest = ex.alt(*(ex.seq(ex.chars(m & clashing), to) for m, to in automata.moves(own)))
            paths[rest] = ex.EMPTY
        cells = partition(
            (members, (target, after, is_longest))
            for state, after, is_longest in alive
            for members, target in automata.moves(state)
        )
        cells.append((~sum(cell for cell, _ in cells), []))
        for (members, rest), (cell, left) in itertools.product(automata.moves(own), cells):
            if not (members := members & cell & ~clashing):
                continue
            if not left or rest is ex.EMPTY:
                _add(paths, None, ex.seq(ex.chars(members), rest))
                continue
            if (reached := (rest, frozenset(left))) not in numbers:
                numbers[reached] = len(states)
                states.append(reached)
            _add(paths, numbers[reached], ex.chars(members))
        nodes.append(paths)
    # Where no cut lies ahead, the lexeme's own expression is shorter than any that we would find.
    for number in set(range(1, len(nodes))) - _before_cuts(nodes):
        nodes[number] = {None: states[number][0]}
    return nodes


def _sources(nodes: list[_Paths]) -> defaultdict[object, set[int]]:
    sources = defaultdict[object, set[int]](set)
    for number, paths in enumerate(nodes):
        for target in paths:
            sources[target].add(number)
    return sources


def _before_cuts(nodes: list[_Paths]) -> set[int]:
    sources, found = _sources(nodes), set[int]()
    stack: list[object] = [target for target in sources if isinstance(target, Expr)]
    while stack:
        stack += (new := sources[stack.pop()] - found)
        found |= new
    return found


def _from_first_node(nodes: list[_Paths]) -> _Paths:
    """Remove the other nodes one by one, joining the paths that led through each."""
    sources = _sources(nodes)
    for number in reversed(range(1, len(nodes))):
        loop = ex.repeat(nodes[number].pop(number, ex.NOTHING))
        for source in (each for each in sources[number] if each < number):
            way_in = nodes[source].pop(number)
            for target, way_out in nodes[number].items():
                _add(nodes[source], target, ex.seq(way_in, loop, way_out))
                sources[target].add(source)
    return nodes[0]


def _add(paths: _Paths, target: int | Expr | None, texts: Expr) -> None:
    paths[target] = ex.alt(paths.get(target, ex.NOTHING), texts)
