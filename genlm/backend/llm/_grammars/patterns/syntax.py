"""Parses a pattern with the parser of Python's `re`, so that the two cannot disagree."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from re import _parser  # type: ignore[attr-defined]
from typing import Any

from .. import characters
from ..characters import CharSet

Items = Any  # a `re._parser.SubPattern`: pairs of an operator and its argument

SINGLE = {"LITERAL", "NOT_LITERAL", "ANY", "IN"}  # the operators that match one character
REPEATS = {"MAX_REPEAT", "MIN_REPEAT", "POSSESSIVE_REPEAT"}
UNBOUNDED = _parser.MAXREPEAT

_CATEGORIES = {"DIGIT": r"\d", "SPACE": r"\s", "WORD": r"\w"}
_STAND_INS = range(0xDB80, 0xDC00)  # surrogates that stand for properties while Python parses
_PIECE = re.compile(
    r"""\\(?P<property>[pP])(?:\{(?P<name>[\w =:.&^-]{1,64})\}|(?P<letter>[A-Z]))
    | \\[ux]\{(?P<code>[0-9a-fA-F]{1,6})\} | \\c(?P<control>[A-Za-z]) | \\k<(?P<reference>\w{1,64})>
    | \\. | \[\^?\]? | \(\?<(?=[A-Za-z_]) | .""",
    re.VERBOSE | re.DOTALL,
)
_CLASS_ESCAPE = re.compile(r"\\[dDsSwWpP]")


@dataclass(frozen=True)
class Tree:
    """A parsed pattern."""

    items: Items
    flags: int
    is_in_schema: bool
    properties: dict[int, CharSet]  # by the code point that stands for each

    @property
    def looks_around(self) -> bool:
        return any(
            name.startswith("ASSERT") or (name == "AT" and "BOUNDARY" in argument.name)
            for name, argument in descendants(self.items)
        )

    @property
    def looks_at_lines(self) -> bool:
        """Whether it has a `^` or `$` for lines, but for one that adds nothing to a final `.*`."""
        items, rest_of_line = self.items, ([("ANY", None)], [("NOT_LITERAL", ord("\n"))])
        match named(items)[-2:]:
            case [("MAX_REPEAT", (_, most, inner)), ("AT", place)] if place.name == "AT_END":
                items = items[:-1] if most == UNBOUNDED and named(inner) in rest_of_line else items
        places = {argument.name for name, argument in descendants(items) if name == "AT"}
        return bool(self.flags & re.MULTILINE and places & {"AT_BEGINNING", "AT_END"})

    def members(self, name: str, argument: Any, flags: int) -> CharSet:
        """The characters that one of the `SINGLE` operators matches."""
        if name == "ANY":
            return characters.ALL if flags & re.DOTALL else ~characters.of("\n")
        is_ascii, is_negated = bool(flags & re.ASCII), name == "NOT_LITERAL"
        listed = categories = 0
        for kind, value in named(argument) if name == "IN" else [("LITERAL", argument)]:
            if kind == "NEGATE":
                is_negated = True
            elif kind == "RANGE":
                listed |= characters.between(*value)
            elif kind == "LITERAL":
                listed |= self.properties.get(value) or characters.between(value, value)
            else:
                found = characters.in_category(_CATEGORIES[value.name.split("_")[-1]], is_ascii)
                categories |= ~found if "NOT" in value.name else found
        if flags & re.IGNORECASE:
            listed = characters.in_any_case(listed, is_ascii)
        return ~(listed | categories) if is_negated else listed | categories


def parse(text: str, flags: int, is_in_schema: bool) -> Tree:
    properties: dict[int, CharSet] = {}
    try:
        try:
            items = _parser.parse(text, flags)
        except re.error:
            if (translated := _in_pythons_syntax(text, properties, is_in_schema)) == text:
                raise
            items = _parser.parse(translated, flags)
    except (re.error, OverflowError) as error:
        raise ValueError(f"the pattern {text!r:.80} is not valid in Python: {error}") from None
    return Tree(items, items.state.flags, is_in_schema, properties)


def named(items: Items) -> list[tuple[str, Any]]:
    return [(operator.name, argument) for operator, argument in items]


def inner_flags(flags: int, added: int, removed: int) -> int:
    """The flags inside a group such as `(?i-s:...)`."""
    return (flags & ~re.ASCII if added & re.UNICODE else flags) & ~removed | added


def descendants(items: Items) -> Iterator[tuple[str, Any]]:
    """Each operator's name and argument, at any depth."""
    for name, argument in named(items):
        yield name, argument
        inner = argument[1] if name == "BRANCH" else argument
        for each in inner if isinstance(inner, tuple | list) else [inner]:
            if isinstance(each, _parser.SubPattern):
                yield from descendants(each)


def _in_pythons_syntax(text: str, properties: dict[int, CharSet], is_in_schema: bool) -> str:
    """Rewrite what JavaScript and Rust have and Python lacks. This fills in `properties`."""
    text = re.sub(r"\A(\^)(\(\?[imsx]+\))", r"\2\1", text)  # Python takes flags only at the start
    pieces: list[str] = []
    stand_ins: dict[tuple[str, str], str] = {}
    is_in_class, before = False, ""
    for match in _PIECE.finditer(text):
        piece = match[0]
        if match["property"]:
            key = match["property"], match["name"] or match["letter"]
            if key not in stand_ins:
                if len(stand_ins) == len(_STAND_INS):
                    raise ValueError(f"a pattern takes at most {len(_STAND_INS)} properties")
                code, members = _STAND_INS[len(stand_ins)], characters.with_property(key[1])
                properties[code] = members if key[0] == "p" else ~members
                stand_ins[key] = chr(code)
            piece = stand_ins[key]
        elif match["code"]:
            piece = rf"\U{int(match['code'], 16):08x}"
        elif match["control"]:
            piece = rf"\x{ord(match['control']) % 32:02x}"
        elif is_in_class:
            is_in_class = piece[0] == "\\" or piece[-1] != "]"
            if piece == "-" and (
                _CLASS_ESCAPE.match(before) or _CLASS_ESCAPE.match(text, match.end())
            ):
                piece = r"\-"
        elif piece == "[^]" and is_in_schema:
            piece = r"[\s\S]"
        elif piece[0] == "[":
            is_in_class = True
        elif match["reference"]:
            piece = f"(?P={match['reference']})"
        else:
            piece = {"(?<": "(?P<", r"\z": r"\Z"}.get(piece, piece)
        pieces.append(piece)
        before = match[0]
    return "".join(pieces)
