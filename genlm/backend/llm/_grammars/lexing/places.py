"""Lays a grammar out as a graph, to tell which lexemes may stand next to each other.

The graph lets a rule return to any of its callers, so it errs on the side of too many neighbours.
"""

from collections import defaultdict
from typing import NamedTuple

from .. import expressions as ex
from ..expressions import Expr
from ..time_limit import check_time

# A small part is laid out at each use, which keeps its uses apart. So is a small rule, at a depth
# of up to two rules, unless that would give the graph over so many nodes.
_COPIED_SIZE = 40
_COPIED_DEPTH = 2
_COPIED_NODES = 6000


class Place(NamedTuple):
    """One use of a lexeme or a token, as an edge between two nodes."""

    terminal: Expr
    start: int
    end: int


class Graph:
    """Nodes are numbers. Node 0 starts the grammar, and `skips` are the edges that take no text."""

    def __init__(self, root: Expr) -> None:
        self._copied_depth = _COPIED_DEPTH
        while not self._lay_out_all(root):
            self._copied_depth -= 1
        following = defaultdict(list, {node: [*others] for node, others in self.skips.items()})
        for place in self.places:
            following[place.start].append(place.end)
        self.order = list(ex.post_order(0, lambda node: reversed(following[node])))

    def _lay_out_all(self, root: Expr) -> bool:
        self.places: list[Place] = []
        self.skips: defaultdict[int, list[int]] = defaultdict(list)
        self.size = 2
        self._shared: dict[Expr, tuple[int, int]] = {}
        self._left: list[tuple[Expr, int, int, int]] = [(root, 0, 1, 0)]
        while self._left:
            check_time()
            if self._copied_depth and self.size > _COPIED_NODES:
                return False
            self._lay_out(*self._left.pop())
        return True

    def gather(self, values: list[int]) -> list[int]:
        """For each node, the `|` of the values of the places that can come next."""
        gathered = [0] * self.size
        for place, value in zip(self.places, values, strict=True):
            gathered[place.start] |= value
        has_changed = True
        while has_changed:
            has_changed = False
            for node in self.order:
                check_time()
                before = gathered[node]
                for other in self.skips.get(node, ()):
                    gathered[node] |= gathered[other]
                has_changed |= gathered[node] != before
        return gathered

    def _new_nodes(self, count: int) -> range:
        self.size += count
        return range(self.size - count, self.size)

    def _lay_out(self, expr: Expr, start: int, end: int, depth: int) -> None:
        if isinstance(expr, ex.Lexeme | ex.Token):
            self.places.append(Place(expr, start, end))
            if expr.parts and expr.parts[0].is_nullable:
                self.skips[start].append(end)
        elif isinstance(expr, ex.Rule) and depth < self._copied_depth and _is_copied(expr):
            self._left.append((expr.body, start, end, depth + 1))
        elif isinstance(expr, ex.Rule) or not _is_small(expr):
            if expr not in self._shared:
                first, last = self._new_nodes(2)
                self._shared[expr] = first, last
                self._lay_out_parts(expr, first, last, 0)
            first, last = self._shared[expr]
            self.skips[start].append(first)
            self.skips[last].append(end)
        else:
            self._lay_out_parts(expr, start, end, depth)

    def _lay_out_parts(self, expr: Expr, start: int, end: int, depth: int) -> None:
        if expr is ex.EMPTY:
            self.skips[start].append(end)
        elif isinstance(expr, ex.Seq):
            nodes = [start, *self._new_nodes(len(expr.parts) - 1), end]
            self._left += [(p, nodes[i], nodes[i + 1], depth) for i, p in enumerate(expr.parts)]
        elif isinstance(expr, ex.Repeat):
            first, last = self._new_nodes(2)
            self._left.append((expr.parts[0], first, last, depth))
            self.skips[start] += [first] if expr.least else [first, end]
            self.skips[last] += [end] if expr.most == 1 else [first, end]
        else:
            self._left += [(child, start, end, depth) for child in ex.children(expr)]


def _is_copied(rule: ex.Rule) -> bool:
    return not rule.is_link and _is_small(rule.body)


def _is_small(expr: Expr) -> bool:
    return expr.outer_size <= _COPIED_SIZE
