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

_FEW = 16  # ASCII characters. So few start so few tokens that it is cheap to try every end.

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


def is_wide(item: Expr) -> bool:
    """Whether it repeats many characters, as a name does."""
    return (_repeated(item) & characters.ASCII).bit_count() > _FEW


def is_like_a_comment(item: Expr) -> bool:
    """Whether it repeats all characters but a few."""
    return _repeated(item) < 0


def swallows(first: Expr, second: Expr) -> bool:
    """Whether the first is wide, and repeats a character that may start the second."""
    return is_wide(first) and bool(_repeated(first) & Automata().first(second))


def ending_early(item: Expr) -> Expr:
    """A terminal such as `".*?"` ends at the first place where it can.

    That is sure only with one lazy repeat, among parts of fixed length. Any other keeps all texts.
    """
    parts = item.parts if isinstance(item, ex.Seq) else [item]
    match [part for part in parts if _length(part) is None]:
        case [ex.Repeat(is_lazy=True) as lazy] if _length(lazy.parts[0]) is not None:
            return ex.shortest(item)
    return item


def substrings(options: Any) -> Expr:
    """llguidance's `%regex`, which holds the substrings of a text."""
    texts = [each for value in options.values() for each in value if isinstance(each, str)]
    stand_in = ex.repeat(ex.chars(characters.of(set("".join(texts)))))
    return ex.native(f"%regex {json.dumps(options)}", stand_in)


def _repeated(item: Expr) -> CharSet:
    loops = [
        each.parts[0]
        for each in ex.walk(item)
        if isinstance(each, ex.Repeat) and (each.most is None or each.most > 2)
    ]
    sets = (each.members for each in ex.walk(ex.alt(*loops)) if isinstance(each, ex.Chars))
    return functools.reduce(operator.or_, sets, 0)


def _length(item: Expr) -> int | None:
    """The length that all its texts have, if they plainly have one."""
    lengths: dict[Expr, int | None] = {}
    for each in ex.walk(item):
        inner = [length for part in each.parts if (length := lengths[part]) is not None]
        match each:
            case _ if len(inner) < len(each.parts):
                lengths[each] = None
            case ex.Chars():
                lengths[each] = 1
            case ex.Literal(text):
                lengths[each] = len(text)
            case ex.Seq():
                lengths[each] = sum(inner)
            case ex.Repeat(least, most) if least == most:
                lengths[each] = least * inner[0]
            case ex.Alt() if len(set(inner)) == 1:
                lengths[each] = inner[0]
            case _:
                lengths[each] = None
    return lengths[item]
