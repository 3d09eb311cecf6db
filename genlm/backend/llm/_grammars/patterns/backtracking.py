"""Writes a parsed pattern out for the `regex` package, whose matching can be given a time limit.

That package reads some syntax and some classes otherwise than `re`, so all is spelled out for it.
"""

import re
from typing import Any

from .. import characters
from .syntax import REPEATS, SINGLE, UNBOUNDED, Items, Tree, inner_flags, named

_MANNERS = {"MAX_REPEAT": "", "MIN_REPEAT": "?", "POSSESSIVE_REPEAT": "+"}


def for_regex_package(tree: Tree) -> str:
    return _write(tree, tree.items, tree.flags)


def _write(tree: Tree, items: Items, flags: int) -> str:
    return "".join(_write_item(tree, name, argument, flags) for name, argument in named(items))


def _write_item(tree: Tree, name: str, argument: Any, flags: int) -> str:
    def inner(items: Items) -> str:
        return _write(tree, items or [], flags)

    if name in SINGLE:
        return characters.as_class(tree.members(name, argument, flags))
    if name in REPEATS:
        least, most, items = argument
        # In a possessive repeat, `re` does not go back into an earlier turn either.
        turn = f"(?{'>' if name == 'POSSESSIVE_REPEAT' else ':'}{inner(items)})"
        return f"{turn}{{{least},{'' if most == UNBOUNDED else most}}}{_MANNERS[name]}"
    match name, argument:
        case "BRANCH", (_, options):
            return f"(?:{'|'.join(map(inner, options))})"
        case "SUBPATTERN", (number, added, removed, items):
            body = _write(tree, items, inner_flags(flags, added, removed))
            return f"({body})" if number else f"(?:{body})"
        case "ATOMIC_GROUP", items:
            return f"(?>{inner(items)})"
        case "ASSERT" | "ASSERT_NOT", (direction, items):
            return f"(?{'<' * (direction < 0)}{'=' if name == 'ASSERT' else '!'}{inner(items)})"
        case "GROUPREF", number:
            return rf"(?{'i' * bool(flags & re.IGNORECASE)}:\g<{number}>)"
        case "GROUPREF_EXISTS", (number, then, otherwise):
            return f"(?({number}){inner(then)}|{inner(otherwise)})"
        case "AT", place:
            return _write_place(place.name, flags, tree.is_in_schema)
    assert name == "FAILURE"
    return "(?!)"


def _write_place(place: str, flags: int, is_in_schema: bool) -> str:
    if "BOUNDARY" in place:
        word = characters.as_class(characters.in_category(r"\w", bool(flags & re.ASCII)))
        boundary = f"(?<={word})(?!{word})|(?<!{word})(?={word})"
        if place == "AT_BOUNDARY":
            return f"(?:{boundary})"
        # Before Python 3.14, `\B` is not found in the empty text.
        return f"(?!{boundary})" if re.match(r"\B", "") else rf"(?!{boundary}|\A\Z)"
    if flags & re.MULTILINE and "STRING" not in place:
        return "(?m:^)" if place == "AT_BEGINNING" else "(?m:$)"
    if "BEGINNING" in place:
        return r"\A"
    return "$" if place == "AT_END" and not is_in_schema else r"\Z"
