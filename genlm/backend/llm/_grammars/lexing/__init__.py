"""Divides a grammar into lexemes in such a way that llguidance's lexer loses no text.

That lexer runs all the lexemes that may come next side by side, and ends one only when none can
take the next character. It never goes back. So after "42", a full stop is always read as part of a
number, and "42." is lost to `NUMBER "."`. That is a *clash*. It is mended by cutting the lexeme
that goes on, at the place where the other may end, so that the parser decides between them.

Lexemes of single characters never clash, but they are slow. So only what clashes is cut.
"""

from .. import expressions as ex
from ..automata import Automata
from ..characters import are_many
from ..expressions import Expr
from .clashes import ClashFinder
from .cutting import cut, in_characters
from .keywords import with_strings_joined

# A cut makes new lexemes, which may clash in turn. If that goes on for this many rounds, or takes
# this many cuts and two for each first clash, each lexeme that clashes is cut into characters.
_CAREFUL_ROUNDS = 12
_CAREFUL_CUTS = 120


def in_lexemes(root: Expr) -> Expr:
    """The same grammar, with all its text in lexemes that do not clash."""
    automata = Automata()
    finder = ClashFinder(automata)
    whole = ex.rewrite(root, lambda expr: _with_lexemes(expr, finder))
    if not (first := finder.find(whole)):
        return whole
    cuts: dict[Expr, Expr] = {}
    clashes = first
    for _ in range(_CAREFUL_ROUNDS):
        if len(cuts) + len(clashes) > _CAREFUL_CUTS + 2 * len(first):
            break
        for lexeme, rivals in clashes.items():
            if _is_like_whitespace(item := lexeme.parts[0]):
                # It stands between all else. As a rule it would hide what follows each use.
                cuts[lexeme] = in_characters(item, automata)
                continue
            pieces = cut(lexeme, rivals, automata) or in_characters(item, automata)
            cuts[lexeme] = ex.Rule("cut", pieces)
        if not (clashes := finder.find(result := _with_cuts(whole, cuts))):
            return result
    cuts, clashes = {}, first
    while clashes:
        cuts |= {each: ex.Rule("cut", in_characters(each.parts[0], automata)) for each in clashes}
        clashes = finder.find(result := _with_cuts(whole, cuts))
    return result


def _is_like_whitespace(item: Expr) -> bool:
    """Whether it is a run of characters from a small set."""
    if not (isinstance(item, ex.Repeat) and isinstance(each := item.parts[0], ex.Chars)):
        return False
    return each.members > 0 and each.members.bit_count() < 32 and not are_many(each.members)


def _with_cuts(root: Expr, cuts: dict[Expr, Expr]) -> Expr:
    return ex.rewrite(root, lambda expr: cuts.get(expr, expr))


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
        others = (part for part in expr.parts if not part.is_regular)
        return ex.alt(ex.lexeme(regular), *with_strings_joined(others))
    return expr
