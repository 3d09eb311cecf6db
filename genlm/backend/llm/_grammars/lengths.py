"""Finds how long an expression's texts can be."""

import math

from . import expressions as ex
from .expressions import MAX_SPELLED, Expr


def length_bounds(texts: Expr) -> tuple[float, float]:
    """No text of a regular expression is shorter than the first, or longer than the second."""
    shortest = ex.settled(texts, 0.0, _shortest_length)[texts]
    return shortest, ex.settled(texts, 0.0, _longest_length)[texts]


def without_endless_rules(root: Expr) -> Expr:
    """Remove the rules that hold no text, and refuse a grammar that would force a huge one.

    llguidance would follow either to the end while it holds the GIL.
    """
    lengths = ex.settled(root, math.inf, _shortest_length)
    if lengths[root] == math.inf:
        rules = [each for each in lengths if isinstance(each, ex.Rule) and each.body.parts]
        endless = [rule.name for rule in rules if lengths[rule] == math.inf]
        why = f", as {endless[0]!r} has no base case and never ends" if endless else ""
        raise ValueError(f"the grammar cannot be used: no text matches it{why}")
    if any(MAX_SPELLED < length < math.inf for length in lengths.values()):
        raise ValueError(
            "the grammar is too large: the shortest text of one of its parts has over "
            f"{MAX_SPELLED:,} characters"
        )
    if math.inf not in lengths.values():
        return root
    return ex.rewrite(root, lambda expr: ex.NOTHING if lengths[expr] == math.inf else expr)


def _shortest_length(expr: Expr, inner: list[float]) -> float:
    """A lower bound on the length of an expression's texts, given those of its children."""
    match expr:
        case ex.Chars() | ex.Token():
            return 1
        case ex.Literal(text):
            return len(text)
        case ex.Alt():
            return min(inner, default=math.inf)
        case ex.And():
            return max(inner)
        case ex.Not():
            return 0
        case ex.Repeat(least):
            length = least and min(least, MAX_SPELLED + 1) * inner[0]
        case _:
            length = sum(inner)
    return length if length == math.inf else min(length, MAX_SPELLED + 1)


def _longest_length(expr: Expr, inner: list[float]) -> float:
    match expr:
        case ex.Chars():
            return 1
        case ex.Literal(text):
            return len(text)
        case ex.Seq():
            return sum(inner)
        case ex.Alt():
            return max(inner, default=0)
        case ex.And():
            return min(inner)
        case ex.Repeat(_, int(most)):
            return most * inner[0]
    return math.inf
