"""The characters of the strings that schemas allow, before they are spelled as JSON."""

from collections.abc import Iterable, Sequence

from .. import expressions as ex
from ..automata import Automata
from ..expressions import Expr
from ..lengths import length_bounds
from ..patterns import Pattern
from .numbers import Numbers
from .schema import Schema, counts, stated
from .shapes import Shapes

# llguidance makes a state for each length that it meets, and has room for only so many.
_MAX_LENGTH = 10_000  # a higher `maxLength` is left to the verdict


class Strings:
    """Finds regular expressions for the strings of one document."""

    def __init__(self) -> None:
        self.is_exact = True
        self._automata = Automata()
        self._searched: dict[Pattern, tuple[Expr, bool]] = {}

    def matching(self, pattern: Pattern) -> Expr:
        """At least the strings in which a pattern is found."""
        if pattern not in self._searched:
            self._searched[pattern] = pattern.searched_texts()
            self.is_exact &= self._searched[pattern][1]
        return self._searched[pattern][0]

    def not_matching(self, pattern: Pattern) -> Expr:
        """At least the other strings."""
        texts = self.matching(pattern)
        return ex.not_(texts) if self._searched[pattern][1] else ex.ANYTHING

    def of(self, schemas: Sequence[Schema]) -> Expr:
        formats = stated(schemas, "format")
        self.is_exact &= not any(each.also for each in formats)
        texts = ex.and_(
            *(each.texts for each in formats),
            *map(self.matching, stated(schemas, "pattern")),
            *map(self.not_matching, stated(schemas, "excludedPattern")),
            *map(_number_texts, stated(schemas, "numberText")),
        )
        texts = self._of_length(texts, *counts(schemas, "Length"))
        return ex.NOTHING if isinstance(texts, ex.And) and self.is_empty(texts) else texts

    def is_empty(self, texts: Expr, without: Iterable[str] = ()) -> bool:
        """Whether there is surely no text but these. A lexeme without any would be a dead end."""
        if texts is ex.ANYTHING:
            return False
        others = ex.and_(texts, ex.not_(ex.alt(*map(ex.literal, without))))
        return self._automata.is_empty(others, max_states=100)

    def _of_length(self, texts: Expr, least: int, most: int | None) -> Expr:
        shortest, longest = length_bounds(texts)
        if most is not None and (most < max(least, shortest)):
            return ex.NOTHING
        if most is not None and most > _MAX_LENGTH:
            self.is_exact &= most >= longest
            most = None
        least, most = least * (least > shortest), None if most is None or most >= longest else most
        if not least and most is None:
            return texts
        if isinstance(texts, ex.Repeat) and isinstance(texts.parts[0], ex.Chars):
            return ex.repeat(
                texts.parts[0], max(least, texts.least), texts.most if most is None else most
            )
        return ex.and_(texts, ex.repeat(ex.ANY_CHAR, least, most))


def _number_texts(schema: Schema) -> Expr:
    shapes = Shapes().of([schema])
    return ex.alt(*(Numbers(s.schemas, "fraction" not in s.kinds).regular_texts() for s in shapes))
