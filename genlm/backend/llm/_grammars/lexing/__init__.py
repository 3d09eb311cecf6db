"""Divides a grammar into lexemes in such a way that llguidance's lexer loses no text.

That lexer runs all the lexemes that may come next side by side, and ends one only when none can
take the next character. It never goes back. So after "42", a full stop is always read as part of a
number, and "42." is lost to `NUMBER "."`. That is a *clash*. It is mended by cutting the lexeme
that goes on, at the place where the other may end, so that the parser decides between them.

Lexemes of single characters never clash, but they are slow. So only what clashes is cut.
"""

import itertools

from .. import expressions as ex
from ..automata import Automata
from ..expressions import Expr
from .clashes import ClashFinder
from .cutting import cut, in_characters

# A cut makes new lexemes, which may clash in turn. After this many rounds, cut into characters.
_CAREFUL_ROUNDS = 8


def in_lexemes(root: Expr) -> Expr:
    """The same grammar, with all its text in lexemes that do not clash."""
    automata = Automata()
    finder = ClashFinder(automata)
    whole = current = ex.rewrite(root, lambda expr: _with_lexemes(expr, finder))
    cuts: dict[Expr, Expr] = {}
    rounds = itertools.count(1)
    while clashes := finder.find(current):
        is_careful = next(rounds) <= _CAREFUL_ROUNDS
        for lexeme, rivals in clashes.items():
            pieces = cut(lexeme, rivals, automata) if is_careful else None
            cuts[lexeme] = ex.Rule("cut", pieces or in_characters(lexeme.parts[0], automata))
        current = ex.rewrite(whole, lambda expr: cuts.get(expr, expr))
    return current


def _with_lexemes(expr: Expr, finder: ClashFinder) -> Expr:
    """Make a lexeme of what is regular. Neighbours that would clash become one."""
    if expr.is_regular:
        return ex.lexeme(expr)
    if isinstance(expr, ex.Seq):
        parts: list[Expr] = []
        for part in expr.parts:
            while parts and finder.runs_into(parts[-1], part):
                part = ex.seq(parts.pop(), part)
            parts.append(part)
        return ex.seq(*(ex.lexeme(part) if part.is_regular else part for part in parts))
    if isinstance(expr, ex.Alt):
        regular = ex.alt(*(part for part in expr.parts if part.is_regular))
        return ex.alt(ex.lexeme(regular), *(part for part in expr.parts if not part.is_regular))
    return expr
