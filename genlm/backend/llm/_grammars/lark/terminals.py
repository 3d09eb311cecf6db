"""What lark makes of a terminal: how far it reaches, and those of `%import common`."""

import functools
import json
import operator
from typing import Any

from .. import characters
from .. import expressions as ex
from ..automata import Automata
from ..characters import CharSet
from ..expressions import Expr
from ..lengths import length_bounds

_DECIMAL = r"(?:[0-9]+\.[0-9]*|\.[0-9]+)"
_EXPONENT = "[eE][+-]?[0-9]+"
_FLOAT = f"(?:{_DECIMAL}(?:{_EXPONENT})?|[0-9]+{_EXPONENT})"
_NUMBER = f"(?:[0-9]+|{_FLOAT})"
COMMON = {
    "DIGIT": "[0-9]",
    "HEXDIGIT": "[0-9a-fA-F]",
    "INT": "[0-9]+",
    "SIGNED_INT": "[+-]?[0-9]+",
    "DECIMAL": _DECIMAL,
    "_EXP": _EXPONENT,
    "FLOAT": _FLOAT,
    "SIGNED_FLOAT": f"[+-]?{_FLOAT}",
    "NUMBER": _NUMBER,
    "SIGNED_NUMBER": f"[+-]?{_NUMBER}",
    "ESCAPED_STRING": r'"(?:[^"\\\n]|\\.)*"',
    "LCASE_LETTER": "[a-z]",
    "UCASE_LETTER": "[A-Z]",
    "LETTER": "[A-Za-z]",
    "WORD": "[A-Za-z]+",
    "CNAME": "[A-Za-z_][A-Za-z0-9_]*",
    "WS_INLINE": r"[ \t]+",
    "WS": r"[ \t\f\r\n]+",
    "CR": r"\r",
    "LF": r"\n",
    "NEWLINE": r"(?:\r?\n)+",
    "SH_COMMENT": "#.*",
    "CPP_COMMENT": "//.*",
    "SQL_COMMENT": "--.*",
    "C_COMMENT": r"/\*[\s\S]*?\*/",
}


def gap(ignored: list[Expr]) -> Expr:
    """What may stand between terminals. A comment, once opened, reaches as far as it can."""
    spaces, comments = [], []
    either = ex.alt(*ignored)
    for option in ex.parts_as(ex.Alt, either):
        if not option.is_regular:  # it has a judge
            comments.append(option)
        elif _is_like_a_comment(option):
            comments.append(_comment(option))
        else:
            spaces.append(option)
    space = ex.lexeme(ex.repeat(ex.alt(*spaces)), is_longest=True)
    return ex.seq(space, ex.repeat(ex.seq(ex.alt(*comments), space)))


def swallows(first: Expr, second: Expr) -> bool:
    """Whether the first repeats many characters, and one of them may start the second."""
    repeated = _repeated(first)
    return characters.are_many(repeated) and bool(repeated & Automata().first(second))


def ending_early(item: Expr) -> Expr:
    """End a lazy repeat, as in `".*?"`, at the first place where the terminal can end.

    That is sure only if what has to follow it is of fixed length. Any other keeps all its texts,
    as does one that nothing has to follow, which would never repeat.
    """
    if isinstance(item, ex.Alt):
        return ex.alt(*map(ending_early, item.parts))
    parts = ex.parts_as(ex.Seq, item)
    lazy = [i for i, part in enumerate(parts) if isinstance(part, ex.Repeat) and part.is_lazy]
    if not lazy:
        is_nested = len(parts) > 1 and isinstance(parts[-1], ex.Alt)
        return ex.seq(*parts[:-1], ending_early(parts[-1])) if is_nested else item
    start, end = lazy[-1], len(parts)
    while end > start + 1 and parts[end - 1].is_nullable:
        end -= 1
    shortest, longest = length_bounds(ex.seq(*parts[start].parts, *parts[start + 1 : end]))
    if end == start + 1 or shortest != longest:
        return item
    return ex.seq(*parts[:start], ex.shortest(ex.seq(*parts[start:end])), *parts[end:])


def substrings(options: Any) -> Expr:
    """llguidance's `%regex`, which holds the substrings of a text."""
    values = [value for value in options.values() if isinstance(value, str | list)]
    texts = [each for value in values for each in value if isinstance(each, str)]
    stand_in = ex.repeat(ex.chars(characters.of(set("".join(texts)))))
    return ex.native(f"%regex {json.dumps(options)}", stand_in)


def _is_like_a_comment(item: Expr) -> bool:
    """Whether it repeats all characters but a few."""
    return _repeated(item) < 0


def _comment(item: Expr) -> Expr:
    """Two lexemes. The second is never cut, so it starts with at most two characters of the opener.

    The lexer looks one character ahead, so that loses only texts that hold the whole opener.
    """
    parts = ex.parts_as(ex.Seq, item)
    body = next(index for index, part in enumerate(parts) if _is_like_a_comment(part))
    first, second = list(parts[: max(body - 1, 0)]), list(parts[max(body - 1, 0) :])
    if isinstance(opener := second[0], ex.Literal) and len(opener.text) > 2:
        first.append(ex.literal(opener.text[:-2]))
        second[0] = ex.literal(opener.text[-2:])
    whole = ex.lexeme(ex.seq(*second), is_longest=True, is_whole=True)
    return ex.seq(ex.lexeme(ex.seq(*first)), whole)


def _repeated(item: Expr) -> CharSet:
    loops = [
        each.parts[0]
        for each in ex.walk(item)
        if isinstance(each, ex.Repeat) and (each.most is None or each.most > 2)
    ]
    sets = (each.members for each in ex.walk(ex.alt(*loops)) if isinstance(each, ex.Chars))
    return functools.reduce(operator.or_, sets, 0)
