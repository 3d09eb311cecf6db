"""The expression for `Grammar.text`."""

from . import expressions as ex
from .expressions import Expr


def free_text(until: str | None) -> Expr:
    """Any text, up to and including the first `until`."""
    if until is None:
        return ex.ANYTHING
    return ex.shortest(ex.seq(ex.ANYTHING, ex.literal(until, names_tokens=True)))
