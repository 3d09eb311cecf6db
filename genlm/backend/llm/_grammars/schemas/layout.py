"""How JSON is written out: whitespace, punctuation and the spelling of strings."""

import functools
import json
import re
from collections.abc import Sequence
from typing import Any

from .. import characters
from .. import expressions as ex
from ..automata import Automata
from ..characters import CharSet
from ..expressions import Expr
from ..patterns import Pattern
from .keywords import OPTIONS

# A few blanks, then maybe a line break or an empty line, and an indent.
_GAP = r"[ \t]{0,20}(?:(?:\r?\n){1,2}[ \t]{0,128})?"
_BLANKS = ex.repeat(ex.chars(characters.of(" \t\r\n")))
_ESCAPES = {char: json.dumps(char)[1:-1] for char in [*map(chr, range(32)), '"', "\\"]}
_ESCAPED = characters.of(_ESCAPES)
_QUOTE = ex.literal('"')
_OPTION_TYPES = {
    **dict.fromkeys(("whitespace_flexible", "lenient", "coerce_one_of"), bool),
    **dict.fromkeys(("item_separator", "key_separator", "whitespace_pattern"), str),
    "json_allowed_escapes": str,
}


@functools.lru_cache(maxsize=256)
def _spelled_character(members: CharSet) -> Expr:
    by_start: dict[str, str] = {}
    for char, escape in _ESCAPES.items():
        if members & characters.of(char):
            by_start[escape[1:-1]] = by_start.get(escape[1:-1], "") + escape[-1]
    ends = (ex.seq(ex.literal(s), ex.chars(characters.of(last))) for s, last in by_start.items())
    return ex.alt(ex.chars(members & ~_ESCAPED), ex.seq(ex.literal("\\"), ex.alt(*ends)))


_OUTLINE = ex.seq(
    _QUOTE,
    ex.repeat(ex.alt(ex.chars(~_ESCAPED), ex.seq(ex.literal("\\"), ex.ANY_CHAR))),
    _QUOTE,
)


class Layout:
    """The lexemes of one grammar. Whitespace belongs to the punctuation beside it."""

    def __init__(self, options: Any, separators: object) -> None:
        options = _checked(options) | _as_options(separators)
        if "whitespace_pattern" in options:
            gap = ex.optional(_whitespace("whitespace_pattern", options, _BLANKS))
        else:
            gap = _default_gap() if options.get("whitespace_flexible", True) else ex.EMPTY
        self._gap = gap
        self.comma = self._separator(",", "item_separator", options)
        self.colon = self._separator(":", "key_separator", options)
        letters = options.get("json_allowed_escapes", 'nrbtf"u\\')
        self._writable = ~characters.of(c for c, text in _ESCAPES.items() if text[1] not in letters)
        self._spelled: dict[Expr, Expr] = {}

    def bracketed(self, brackets: str, content: Expr, may_be_empty: bool) -> Expr:
        """An array or an object. `content` does not hold the empty text."""
        opening, closing = map(ex.literal, brackets)
        full = ex.seq(content, ex.lexeme(ex.seq(self._gap, closing)))
        empty = ex.lexeme(closing) if may_be_empty else ex.NOTHING
        return ex.seq(ex.lexeme(ex.seq(opening, self._gap)), ex.alt(full, empty))

    def listed(self, item: Expr, least: int, most: int | None) -> Expr:
        """Items with commas between them, and at least one."""
        more = ex.repeat(ex.seq(self.comma, item), max(least - 1, 0), most and most - 1)
        return ex.NOTHING if most is not None and most < 1 else ex.seq(item, more)

    def strings(self, contents: Expr, without: Sequence[str] = ()) -> Expr:
        """The lexeme for the strings whose characters a regular expression holds."""
        texts = ex.seq(_QUOTE, self._spell(contents), _QUOTE)
        # llguidance finds a string's mask quickly only if the exceptions stand outside the quotes.
        return ex.lexeme(ex.and_(texts, ex.not_(_quoted(without))), outline=_OUTLINE)

    def these_strings(self, strings: Sequence[str]) -> Expr:
        return ex.lexeme(_quoted(strings), outline=_OUTLINE)

    def _separator(self, mark: str, option: str, options: dict[str, Any]) -> Expr:
        text = ex.literal(mark)
        if option in options:
            text = _whitespace(option, options, ex.seq(_BLANKS, text, _BLANKS))
        return ex.lexeme(ex.seq(self._gap, text, self._gap))

    def _spell(self, contents: Expr) -> Expr:
        """No character's spelling starts with another's, so this can go part by part."""
        if (spelled := self._spelled.get(contents)) is None:
            match contents:
                case ex.Chars(members):
                    spelled = _spelled_character(members & self._writable)
                case ex.Literal(text):
                    spelled = ex.literal(json.dumps(text, ensure_ascii=False)[1:-1])
                case ex.And() if not all(isinstance(part, ex.Not) for part in contents.parts):
                    spelled = ex.and_(*map(self._spell_condition, contents.parts))
                case _:
                    spelled = ex.with_parts(contents, map(self._spell, contents.parts))
            if isinstance(contents, ex.Not):
                spelled = ex.and_(self._spell(ex.ANYTHING), spelled)
            self._spelled[contents] = spelled
        return spelled

    def _spell_condition(self, part: Expr) -> Expr:
        """Beside a part that holds only well-formed strings, a negation need not see to that."""
        is_negation = isinstance(part, ex.Not)
        return ex.not_(self._spell(part.parts[0])) if is_negation else self._spell(part)


def _quoted(strings: Sequence[str]) -> Expr:
    texts = (json.dumps(each, ensure_ascii=False) for each in strings)
    # A lone surrogate can be written only as an escape.
    return ex.alt(*(ex.literal(text.encode(errors="backslashreplace").decode()) for text in texts))


@functools.cache
def _default_gap() -> Expr:
    return Pattern(_GAP, is_in_schema=True).whole_texts()[0]


def _whitespace(option: str, options: dict[str, Any], allowed: Expr) -> Expr:
    """The texts of an option's pattern that JSON allows in its place."""
    start = f"the option {option!r} of {OPTIONS}"
    try:
        texts, is_exact = Pattern(options[option], is_in_schema=True).whole_texts()
    except ValueError as error:
        raise ValueError(f"{start} is malformed: {error}") from None
    if not is_exact:
        raise ValueError(f"{start} must be a pattern without look-arounds or back-references")
    automata = Automata()
    if automata.is_empty(ex.and_(texts, allowed)):
        raise ValueError(f"{start} matches nothing that JSON allows there")
    is_inside = automata.is_empty(ex.and_(texts, ex.not_(allowed)))
    return texts if is_inside else ex.and_(texts, allowed)


def _checked(options: Any) -> dict[str, Any]:
    if not isinstance(options, dict):
        raise ValueError(f"the schema's {OPTIONS!r} must be an object, not {options!r:.60}")
    given = {name: value for name, value in options.items() if value is not None}
    for name, value in given.items():
        if name not in _OPTION_TYPES:
            raise ValueError(
                f"{OPTIONS} has no option {name!r:.60}, only {', '.join(_OPTION_TYPES)}"
            )
        if not isinstance(value, kind := _OPTION_TYPES[name]):
            raise ValueError(f"the option {name!r} of {OPTIONS} must be a {kind.__name__}")
    return given


def _as_options(separators: object) -> dict[str, Any]:
    match separators:
        case None:
            return {}
        case [str(item), str(key)] if (item.strip(" \t\r\n"), key.strip(" \t\r\n")) == (",", ":"):
            patterns = {"item_separator": re.escape(item), "key_separator": re.escape(key)}
            return {"whitespace_flexible": False, **patterns}
    raise ValueError(
        f"separators must be a comma and a colon, with any whitespace, not {separators!r}"
    )
