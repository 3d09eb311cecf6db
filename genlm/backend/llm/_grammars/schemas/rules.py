"""The rules that masks are made of."""

from .. import expressions as ex
from ..expressions import Expr


def link(place: str, body: Expr | None = None) -> ex.Rule:
    """A rule that keeps an expression shallow, or lets it refer to itself."""
    rule = ex.Rule(place, body)
    rule.is_link = True
    return rule
