"""Keeps a Lark grammar with many keywords fast.

A keyword may run into the next word, as in `WHEREa`. To allow that where a name may stand too, the
name is cut after each keyword, and every cut costs the parser a row for the tokens that reach it.
"""

from collections.abc import Iterable, Iterator

from .. import characters
from .. import expressions as ex
from ..automata import Automata
from ..characters import CharSet
from ..expressions import Expr

_LOOK_ALIKES = characters.of("\u0130\u0131\u017f\u212a")  # in any case, they match i, k or s


def without_look_alikes(terminal: Expr, first: CharSet) -> CharSet:
    """The characters that start a terminal, less the rare forms of a keyword's first letter.

    A name may lack those, and would then clash with every keyword that holds such a letter.
    """
    if not (first & _LOOK_ALIKES and isinstance(terminal, ex.Lexeme)):
        return first
    (item,) = terminal.parts
    options = ex.parts_as(ex.Alt, item)
    if all(_is_caseless(each) or not _starts_with_look_alike(each) for each in options):
        return first & ~_LOOK_ALIKES
    return first


def with_strings_joined(options: Iterable[Expr]) -> Iterator[Expr]:
    """Make one of the options that differ only in their first keyword or sign.

    A row's size grows with the number of options.
    """
    alike: dict[tuple[Expr, Expr], list[Expr]] = {}
    for option in options:
        parts = ex.parts_as(ex.Seq, option)
        if (at := next((i for i, part in enumerate(parts) if _is_string(part)), None)) is None:
            yield option
        else:
            key = ex.seq(*parts[:at]), ex.seq(*parts[at + 1 :])
            alike.setdefault(key, []).append(parts[at])
    for (before, after), strings in alike.items():
        joined = ex.lexeme(ex.alt(*(each.parts[0] for each in strings)))
        yield ex.seq(before, joined if strings[1:] else strings[0], after)


def _is_string(expr: Expr) -> bool:
    """Whether it is a terminal of Lark's that is one string, in one case or any."""
    if not isinstance(expr, ex.Lexeme) or not expr.is_longest or expr.is_whole:
        return False
    return all(isinstance(each, ex.Seq | ex.Chars | ex.Literal) for each in ex.walk(expr.parts[0]))


def _is_caseless(item: Expr) -> bool:
    return isinstance(item, ex.Seq) and all(
        isinstance(each, ex.Chars)
        and each.members == characters.in_any_case(each.members & -each.members)
        for each in item.parts
    )


def _starts_with_look_alike(item: Expr) -> bool:
    return bool(Automata().first(item) & _LOOK_ALIKES)
