"""Replaces rules by their bodies, so that a grammar gets long lexemes and few of them."""

from . import expressions as ex
from .expressions import Expr

_MAX_SIZE = 20_000
_MAX_DEPTH = 40  # of rules in each other, since later passes recurse through an expression


def with_regular_rules_inlined(root: Expr) -> Expr:
    """Inline each rule that is not recursive, has no judge, and is not huge."""
    inlined: dict[Expr, Expr] = {}
    depths: dict[Expr, int] = {}
    for expr in ex.walk(root):
        depth = max((depths.get(child, 0) for child in ex.children(expr)), default=0)
        if not isinstance(expr, ex.Rule):
            is_leaf = expr.is_regular or isinstance(expr, ex.Lexeme)
            parts = (inlined.get(part, part) for part in expr.parts)
            inlined[expr], depths[expr] = expr if is_leaf else ex.with_parts(expr, parts), depth
            continue
        body = inlined.get(expr.body, expr.body)
        if body.is_regular and body.size <= _MAX_SIZE and depth < _MAX_DEPTH and not expr.judge:
            inlined[expr], depths[expr] = body, depth + 1
    return ex.rewrite(root, lambda expr: inlined.get(expr, expr))
