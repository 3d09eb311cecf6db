"""The one form that every kind of grammar is parsed into.

An expression stands for a set of texts. Make one with the functions here, which simplify it and
give equal expressions the same object, so `is` compares them and a repeated part costs nothing.

An expression is *regular* unless it holds a `Rule`, a `Token` or a `Lexeme`. Each largest regular
part becomes a lexeme, which is the unit that llguidance's lexer matches.
"""

from __future__ import annotations

import itertools
import weakref
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

from . import characters
from .characters import CharSet
from .time_limit import check_time

Judge = Callable[[str], str | None]  # gives None for a valid text, or else what is wrong with it

MAX_SPELLED = 250_000  # characters that a part of a grammar may need
_MAX_SIZE = 1 << 40


class Expr:
    """An expression. The arguments of a subclass are in its `__match_args__`, and never change."""

    __match_args__: tuple[str, ...] = ()
    parts: tuple[Expr, ...] = ()
    is_regular = False
    is_nullable = False  # it holds the empty text. Only a regular expression knows this.
    size = 1  # how many nodes it would have if no part were shared, not counting inside rules
    outer_size = 1  # the same, not counting inside lexemes either
    digest = 0  # a hash that is the same in every process


class Chars(Expr):
    """Any one character of a set."""

    __match_args__ = ("members",)
    members: CharSet


class Literal(Expr):
    """One text. With `names_tokens`, a special token's name in it stands for that token."""

    __match_args__ = ("text", "names_tokens")
    text: str
    names_tokens: bool


class Seq(Expr):
    """Its parts, one after the other."""


class Alt(Expr):
    """Any one of its parts."""


class Repeat(Expr):
    """Its part, several times. `is_lazy` notes how it was written, and changes nothing."""

    __match_args__ = ("least", "most", "is_lazy")
    least: int
    most: int | None
    is_lazy: bool


class And(Expr):
    """The texts that all its parts hold. They are regular."""


class Not(Expr):
    """The texts that its part, which is regular, lacks."""


class Shortest(Expr):
    """The texts of its part, which is regular, that do not start with another of them."""


class Native(Expr):
    """A terminal that only llguidance can match. Its part holds at least its texts."""

    __match_args__ = ("source",)
    source: str


class Lexeme(Expr):
    """A regular expression that the lexer matches on its own. See `lexeme`."""

    __match_args__ = ("is_longest", "is_whole", "outline", "max_tokens")
    is_longest: bool
    is_whole: bool
    outline: Expr | None
    max_tokens: int | None


class Token(Expr):
    """One added or special token. `ids` is in llguidance's notation, or empty if not yet known."""

    __match_args__ = ("name", "ids")
    name: str
    ids: str


class Budgeted(Expr):
    """Its part, which is free text that `until` may end, in at most `max_tokens` tokens."""

    __match_args__ = ("until", "max_tokens")
    until: str
    max_tokens: int


class Annotated(Expr):
    """Its part, with one of llguidance's notes on a rule's parameter written after it."""

    __match_args__ = ("note",)
    note: str


class Rule(Expr):
    """A named expression, whose `body` is set later so that it can refer to itself.

    With a `judge`, the body may hold too much, and a finished text must pass the judge too.
    """

    def __init__(self, name: str, body: Expr | None = None, judge: Judge | None = None) -> None:
        self.name, self.body, self.judge = name, body or NOTHING, judge
        self.has_parameter = False
        self.is_link = False  # one of many in a chain, whose uses are not worth telling apart
        self.digest = _digest(name)


E = TypeVar("E", bound=Expr)
V = TypeVar("V")
_known: weakref.WeakValueDictionary[tuple[Any, ...], Any] = weakref.WeakValueDictionary()


def _digest(value: object) -> int:
    if isinstance(value, str):
        return zlib.crc32(value.encode(errors="surrogatepass"))
    return value.digest if isinstance(value, Expr) else hash(value or 0)


def _make(kind: type[E], parts: tuple[Expr, ...], *arguments: object, is_nullable: bool) -> E:
    check_time()
    # By id, as a key that held the parts would keep a rule, and so this expression, alive.
    key = kind, arguments, *map(id, parts)
    if (made := _known.get(key)) is None:
        made = kind()
        vars(made).update(zip(kind.__match_args__, arguments, strict=True))
        made.parts = parts
        made.is_regular = kind not in (Lexeme, Token, Budgeted, Annotated) and all(
            part.is_regular for part in parts
        )
        made.is_nullable = is_nullable
        made.size = min(1 + sum(part.size for part in parts), _MAX_SIZE)
        if kind is not Lexeme:
            made.outer_size = min(1 + sum(part.outer_size for part in parts), _MAX_SIZE)
        made.digest = hash(tuple(map(_digest, (kind.__name__, *arguments, *parts))))
        made = _known.setdefault(key, made)
    return made


NOTHING: Expr = _make(Alt, (), is_nullable=False)  # no text
EMPTY: Expr = _make(Seq, (), is_nullable=True)  # the empty text
ANY_CHAR: Expr = _make(Chars, (), characters.ALL, is_nullable=False)
ANYTHING: Expr = _make(Repeat, (ANY_CHAR,), 0, None, False, is_nullable=True)


def chars(members: CharSet) -> Expr:
    return _make(Chars, (), members, is_nullable=False) if members else NOTHING


def literal(text: str, names_tokens: bool = False) -> Expr:
    if not text.isascii() and not all(characters.of(c) for c in set(text)):
        return NOTHING  # it has a surrogate
    return _make(Literal, (), text, names_tokens, is_nullable=False) if text else EMPTY


def seq(*items: Expr) -> Expr:
    # Each rule that repeats the next one twice would double a sequence or a literal.
    if sum(len(getattr(item, "text", item.parts)) for item in items) > MAX_SPELLED:
        raise ValueError(f"the grammar is too large: a part has over {MAX_SPELLED:,} characters")
    parts: list[Expr] = []
    runs = itertools.groupby(_flat(Seq, items), lambda part: getattr(part, "names_tokens", None))
    for names_tokens, run in runs:
        same: list[Any] = list(run)
        if names_tokens is not None and len(same) > 1:
            same = [literal("".join(part.text for part in same), names_tokens)]
        parts += same
    if NOTHING in parts:
        return NOTHING
    if len(parts) == 1:
        return parts[0]
    return _make(Seq, tuple(parts), is_nullable=all(part.is_nullable for part in parts))


def alt(*items: Expr) -> Expr:
    options = dict.fromkeys(_flat(Alt, items))
    if len(sets := [each for each in options if isinstance(each, Chars)]) > 1:
        members = 0
        for each in sets:
            members |= each.members
            del options[each]
        options[chars(members)] = None
    parts = _in_order(options)
    if len(parts) == 1:
        return parts[0]
    return _make(Alt, parts, is_nullable=any(part.is_nullable for part in parts))


def repeat(item: Expr, least: int = 0, most: int | None = None, is_lazy: bool = False) -> Expr:
    """From `least` to `most` times, or any number of times if `most` is None."""
    if most is not None and most < least:
        return NOTHING
    if item is NOTHING:
        return NOTHING if least else EMPTY
    if item is EMPTY or most == 0:
        return EMPTY
    if least == most == 1:
        return item
    if isinstance(item, Repeat) and item.least <= 1 and item.most is None:
        return repeat(item.parts[0], least * item.least, None, is_lazy and item.is_lazy)
    least = 0 if item.is_nullable else least
    return _make(Repeat, (item,), least, most, is_lazy, is_nullable=not least)


def optional(item: Expr) -> Expr:
    return item if item.is_nullable else repeat(item, 0, 1)


def and_(*items: Expr) -> Expr:
    parts = _in_order(dict.fromkeys(each for each in _flat(And, items) if each is not ANYTHING))
    assert all(part.is_regular for part in parts)
    is_nullable = all(part.is_nullable for part in parts)
    if NOTHING in parts or EMPTY in parts:
        return EMPTY if is_nullable else NOTHING
    if len(parts) < 2:
        return parts[0] if parts else ANYTHING
    return _make(And, parts, is_nullable=is_nullable)


def not_(item: Expr) -> Expr:
    assert item.is_regular
    if isinstance(item, Not):
        return item.parts[0]
    if item is NOTHING:
        return ANYTHING
    if item is ANYTHING or (isinstance(item, Alt) and ANYTHING in item.parts):
        return NOTHING
    return _make(Not, (item,), is_nullable=not item.is_nullable)


def shortest(item: Expr) -> Expr:
    assert item.is_regular
    if item.is_nullable or item is NOTHING:
        return EMPTY if item.is_nullable else NOTHING
    return _make(Shortest, (item,), is_nullable=False)


def native(source: str, stand_in: Expr) -> Expr:
    """A `Native`. Put it in a lexeme that `is_whole`, since it cannot be cut."""
    return _make(Native, (stand_in,), source, is_nullable=stand_in.is_nullable)


def lexeme(
    item: Expr,
    *,
    is_longest: bool = False,
    is_whole: bool = False,
    outline: Expr | None = None,
    max_tokens: int | None = None,
) -> Expr:
    """A regular expression that is not merged with its neighbours.

    Args:
        item: Its texts.
        is_longest: Where many characters would extend it, it need not be able to end before those.
        is_whole: Once it has begun, nothing else need be able to end inside it.
        outline: A small expression that holds all its texts, which saves the compiler time.
        max_tokens: llguidance ends it after this many tokens.
    """
    assert item.is_regular
    if item is NOTHING or item is EMPTY:
        return item
    is_whole = is_whole or max_tokens is not None
    return _make(Lexeme, (item,), is_longest, is_whole, outline, max_tokens, is_nullable=False)


def token(name: str, ids: str = "") -> Expr:
    return _make(Token, (), name, ids, is_nullable=False)


def budgeted(item: Expr, until: str, max_tokens: int) -> Expr:
    return _make(Budgeted, (item,), until, max_tokens, is_nullable=False)


def annotated(item: Expr, note: str) -> Expr:
    return NOTHING if item is NOTHING else _make(Annotated, (item,), note, is_nullable=False)


def link(name: str, body: Expr | None = None) -> Rule:
    """A rule that keeps an expression shallow, or lets it refer to itself."""
    rule = Rule(name, body)
    rule.is_link = True
    return rule


def with_parts(expr: Expr, parts: Iterable[Expr]) -> Expr:
    """An expression of the same kind, made of other parts."""
    if (parts := tuple(parts)) == expr.parts:
        return expr
    match expr:
        case Repeat(least, most, is_lazy):
            return repeat(parts[0], least, most, is_lazy)
        case Lexeme():
            return lexeme(parts[0], **{name: vars(expr)[name] for name in expr.__match_args__})
        case Native(source):
            return native(source, parts[0])
        case Budgeted(until, max_tokens):
            return budgeted(parts[0], until, max_tokens)
        case Annotated(note):
            return annotated(parts[0], note)
    return _MAKERS[type(expr)](*parts)


_MAKERS: dict[type, Callable[..., Expr]] = {
    Seq: seq,
    Alt: alt,
    And: and_,
    Not: not_,
    Shortest: shortest,
}


def parts_as(kind: type[Expr], expr: Expr) -> tuple[Expr, ...]:
    """An expression's parts if it is of this kind, and otherwise itself as the only part."""
    return expr.parts if type(expr) is kind else (expr,)


def children(expr: Expr) -> tuple[Expr, ...]:
    return (expr.body,) if isinstance(expr, Rule) else expr.parts


def walk(root: Expr) -> Iterator[Expr]:
    """Each expression that `root` leads to, once, and after its children unless they lead back."""
    return post_order(root, children)


def post_order(root: V, children: Callable[[V], Iterable[V]]) -> Iterator[V]:
    seen, stack = {root}, [(root, iter(children(root)))]
    while stack:
        for child in stack[-1][1]:
            if child not in seen:
                seen.add(child)
                stack.append((child, iter(children(child))))
                break
        else:
            yield stack.pop()[0]


def settled(root: Expr, first: V, value_of: Callable[[Expr, list[V]], V]) -> dict[Expr, V]:
    """Give each expression a value from its children's, starting at `first`, until none changes."""
    values = dict.fromkeys(walk(root), first)
    unsettled = list(values)
    while unsettled:
        has_changed = False
        for expr in unsettled:
            check_time()
            value = value_of(expr, [values[child] for child in children(expr)])
            has_changed |= value != values[expr]
            values[expr] = value
        unsettled = [each for each in unsettled if has_changed and not each.is_regular]
    return values


def rewrite(root: Expr, change: Callable[[Expr], Expr]) -> Expr:
    """Apply `change` to an expression, and then to the children of the result, all the way down.

    Rules are copied. What is regular, or a lexeme, after the change is not entered.
    """
    done: dict[Expr, Expr] = {}
    unfinished: list[Rule] = []

    def visit(expr: Expr) -> Expr:
        if (result := done.get(expr)) is None:
            check_time()
            result = change(expr)
            if isinstance(original := result, Rule):
                result = Rule(original.name, original.body, original.judge)
                result.has_parameter, result.is_link = original.has_parameter, original.is_link
                unfinished.append(result)
            elif not (result.is_regular or isinstance(result, Lexeme)):
                result = with_parts(result, [visit(part) for part in result.parts])
            done[expr] = result
        return result

    result = visit(root)
    while unfinished:
        rule = unfinished.pop()
        rule.body = visit(rule.body)
    return result


def _flat(kind: type[Expr], items: Iterable[Expr]) -> list[Expr]:
    return [part for item in items for part in parts_as(kind, item)]


def _in_order(items: Iterable[Expr]) -> tuple[Expr, ...]:
    return tuple(sorted(items, key=lambda each: each.digest))
