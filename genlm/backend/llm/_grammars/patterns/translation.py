"""Turns a parsed pattern into a regular expression that holds at least its texts."""

import itertools
import re
from typing import Any

from .. import characters
from .. import expressions as ex
from ..expressions import Expr
from .syntax import REPEATS, SINGLE, UNBOUNDED, Items, Tree, descendants, inner_flags, named

_TESTS = {"AT", "ASSERT", "ASSERT_NOT"}  # they match no text, and depend on their place


def caseless(text: str, is_ascii: bool = False, names_tokens: bool = True) -> Expr:
    """A text in any mix of upper and lower case."""
    letters = ex.seq(*(ex.chars(characters.in_any_case(characters.of(c), is_ascii)) for c in text))
    may_name_token = names_tokens and ("<" in text or "[" in text)
    return ex.alt(letters, ex.literal(text, True)) if may_name_token else letters


class Translation:
    """Translates one pattern. What no regular expression can say is left out, and counted."""

    def __init__(self, tree: Tree) -> None:
        self._tree = tree
        self._omissions = 0

    @property
    def is_exact(self) -> bool:
        return not self._omissions

    def of_pattern(self, rest: Expr, at_start: bool) -> Expr:
        """The pattern and then `rest`, which reaches to the end of the text."""
        return self._before(self._tree.items, self._tree.flags, rest, at_start)

    def _before(self, items: Items, flags: int, rest: Expr, at_start: bool | None) -> Expr:
        """Items and then `rest`. Knowing what follows them makes look-aheads and `$` exact.

        `at_start` tells whether they begin the text, or is None if that is not known.
        """
        runs = []  # of items, each of which either has no tests or is one item
        indices = range(len(items))
        for has_tests, group in itertools.groupby(indices, lambda i: _has_tests(items[i : i + 1])):
            run = list(group)
            for first, last in zip(run, run, strict=True) if has_tests else [(run[0], run[-1])]:
                some = items[first : last + 1]
                runs.append((some, has_tests, at_start))
                least, most = some.getwidth()
                at_start = False if least or at_start is False else None if most else at_start
        for some, has_tests, at_start in reversed(runs):
            if has_tests:
                rest = self._test_before(some, flags, rest, at_start)
            else:
                rest = ex.seq(self.anywhere(some, flags), rest)
        return rest

    def _test_before(self, item: Items, flags: int, rest: Expr, at_start: bool | None) -> Expr:
        match named(item)[0]:
            case "SUBPATTERN", (_, added, removed, inner):
                return self._before(inner, inner_flags(flags, added, removed), rest, at_start)
            case "BRANCH", (_, options):
                return ex.alt(*(self._before(each, flags, rest, at_start) for each in options))
            case "MAX_REPEAT" | "MIN_REPEAT", (0, 1, inner):
                return ex.alt(rest, self._before(inner, flags, rest, at_start))
            case "ASSERT", (1, inner):
                return ex.and_(rest, self._before(inner, flags, ex.ANYTHING, at_start))
            case "ASSERT_NOT", (1, inner):
                omissions = self._omissions
                banned = self._before(inner, flags, ex.ANYTHING, at_start)
                return ex.and_(rest, ex.not_(banned)) if self._omissions == omissions else rest
            case "AT", place if "END" in place.name:
                return ex.and_(rest, self._after_end(place.name, flags))
            case "AT", place if "BEGINNING" in place.name:
                if at_start:
                    return rest
                if at_start is False and not (place.name == "AT_BEGINNING" and flags & re.M):
                    return ex.NOTHING
        return ex.seq(self.anywhere(item, flags), rest)

    def _after_end(self, place: str, flags: int) -> Expr:
        r"""What may follow `$` or `\Z`."""
        if place == "AT_END" and flags & re.MULTILINE:
            return ex.optional(ex.seq(ex.literal("\n"), ex.ANYTHING))
        is_lenient = place == "AT_END" and not self._tree.is_in_schema
        return ex.optional(ex.literal("\n")) if is_lenient else ex.EMPTY

    def anywhere(self, items: Items, flags: int) -> Expr:
        """Items whose surroundings are not known."""
        parts, names_tokens = [], not self._tree.is_in_schema
        for is_text, run in itertools.groupby(named(items), self._is_text):
            if not is_text:
                parts += [self._item(name, argument, flags) for name, argument in run]
                continue
            text = "".join(chr(code) for _, code in run)
            if flags & re.IGNORECASE:
                parts.append(caseless(text, bool(flags & re.ASCII), names_tokens))
            else:
                parts.append(ex.literal(text, names_tokens))
        return ex.seq(*parts)

    def _is_text(self, item: tuple[str, Any]) -> bool:
        return item[0] == "LITERAL" and item[1] not in self._tree.properties

    def _item(self, name: str, argument: Any, flags: int) -> Expr:
        if name in SINGLE:
            return ex.chars(self._tree.members(name, argument, flags))
        if name in REPEATS:
            return self._repeat(name, flags, *argument)
        if name == "BRANCH":
            return ex.alt(*(self.anywhere(each, flags) for each in argument[1]))
        if name == "SUBPATTERN":
            return self.anywhere(argument[3], inner_flags(flags, argument[1], argument[2]))
        if name == "FAILURE":
            return ex.NOTHING
        self._omissions += 1
        if name == "ATOMIC_GROUP":
            return self.anywhere(argument, flags)
        if name == "GROUPREF_EXISTS":
            return ex.alt(*(self.anywhere(each or [], flags) for each in argument[1:]))
        if name == "GROUPREF":
            return self._like_group(argument, flags)
        assert name in _TESTS
        return ex.EMPTY

    def _repeat(self, name: str, flags: int, least: int, most: int, inner: Items) -> Expr:
        shortest, longest = inner.getwidth()
        if name == "POSSESSIVE_REPEAT" and (least != most or shortest != longest):
            self._omissions += 1
        bound = None if most == UNBOUNDED else most
        repeated = ex.repeat(self.anywhere(inner, flags), least, bound, name == "MIN_REPEAT")
        match named(inner):
            # As in `(?:(?!END).)*`, which holds no END. One that ends later is left to the verdict.
            case [("ASSERT_NOT", (1, banned)), (single, _)] if single in SINGLE:
                omissions = self._omissions
                found = ex.and_(self.anywhere(banned, flags), ex.not_(ex.EMPTY))
                if self._omissions == omissions:
                    return ex.and_(repeated, ex.not_(ex.seq(ex.ANYTHING, found, ex.ANYTHING)))
        return repeated

    def _like_group(self, number: int, flags: int) -> Expr:
        """What a back-reference may match: the texts of its group, unless some flags differ."""
        groups = [each for name, each in descendants(self._tree.items) if name == "SUBPATTERN"]
        if any(added or removed for _, added, removed, _ in groups):
            least, most = self._tree.items.state.groupwidths[number]
            return ex.repeat(ex.ANY_CHAR, least, most if most < UNBOUNDED - 1 else None)
        return self.anywhere(next(each[3] for each in groups if each[0] == number), flags)


def _has_tests(items: Items) -> bool:
    return any(name in _TESTS for name, _ in descendants(items))
