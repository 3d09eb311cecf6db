"""The texts of objects: the named properties in the schema's order, and then any others."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from .. import expressions as ex
from ..expressions import Expr
from ..patterns import Pattern
from .schema import NONE, Schema, counts, stated
from .shapes import Shape
from .unevaluated import property_schemas
from .verdict import is_valid

if TYPE_CHECKING:
    from .masks import Masks

KEYWORDS = {"properties", "patternProperties", "additionalProperties", "unevaluatedProperties"}
KEYWORDS |= {"required", "propertyNames", "minProperties", "maxProperties"}
_MAX_COUNTED = 1000  # named properties, times the counts that must be told apart
_MAX_CLASSES = 16  # of other keys, by the patterns that they match


class _Member(NamedTuple):
    name: str
    value: Expr
    is_required: bool


class Objects:
    """The objects of one shape."""

    def __init__(self, masks: Masks, schemas: Sequence[Schema], place: str) -> None:
        self._masks, self._place = masks, place
        masks.is_exact &= not stated(schemas, "unevaluatedProperties")
        self._shape = shape = Shape((*schemas, *property_schemas(schemas)))
        self._rules_for_names = stated(schemas, "propertyNames")
        self._members = [
            _Member(name, value, name in shape.required)
            for name in shape.names
            if (value := self._value(name)) is not ex.NOTHING or name in shape.required
        ]
        self._other = self._any_other()
        for name, value, _ in self._members:
            if value is ex.NOTHING:
                masks.dead_ends.append(f"the required property {name!r:.80} at {place}")

    def texts(self) -> Expr:
        least, most = self._counts()
        may_be_empty = not least and not self._shape.required
        return self._masks.layout.bracketed("{}", self._content(least, most), may_be_empty)

    def _value(self, name: str) -> Expr:
        if all(is_valid(each, name) for each in self._rules_for_names):
            return self._masks.value(self._shape.of_property(name))
        return ex.NOTHING

    def _counts(self) -> tuple[int, int | None]:
        """The bounds on the number of properties that the mask has to count to."""
        least, most = counts(self._shape.schemas, "Properties")
        required, named = len(self._shape.required), len(self._members)
        if self._other is ex.NOTHING:
            most = None if most is not None and most >= named else most
        elif least > required + 1:
            self._masks.is_exact = False  # the other keys may repeat
        if most and most * (named - required + 1) > _MAX_COUNTED:
            self._masks.is_exact, most = False, None
        if least > required and least * (named - required) > _MAX_COUNTED:
            self._masks.is_exact, least = False, 1
        return (least if least > required else 0), most

    def _content(self, least: int, most: int | None) -> Expr:
        """At least one member. Each rule is for the members from one on, after so many others."""
        layout, members = self._masks.layout, self._members
        top = least if most is None else most  # higher counts are all alike, or are too high
        reachable = [range(1)]
        for member in members:
            first = min(reachable[-1].start + member.is_required, top)
            reachable.append(range(first, min(reachable[-1].stop, top) + 1))
        onward = {
            count: layout.listed(self._other, least - count, None if most is None else most - count)
            for count in reachable[-1]
        }
        may_end = True
        for member, before in zip(reversed(members), reversed(reachable[:-1]), strict=True):
            own = ex.seq(layout.these_strings([member.name]), layout.colon, member.value)
            later, onward = onward, {}
            for count in before:
                end = ex.EMPTY if may_end and count + 1 >= least else ex.NOTHING
                rest = ex.alt(end, ex.seq(layout.comma, later[min(count + 1, top)]))
                taken = ex.NOTHING if count == most else ex.seq(own, rest)
                body = taken if member.is_required else ex.alt(taken, later[count])
                onward[count] = ex.link(self._place, body)
            may_end &= not member.is_required
        return onward[0]

    def _any_other(self) -> Expr:
        """One member whose key is not named."""
        masks, schemas = self._masks, self._shape.schemas
        if any(
            each.get("additionalProperties") is NONE and not each.get("patternProperties")
            for each in schemas
        ):
            return ex.NOTHING
        options = []
        for keys, value_schemas in self._classes(masks.names(self._rules_for_names)):
            if not masks.strings.is_empty(keys, without=self._shape.names):
                key = masks.layout.strings(keys, without=list(self._shape.names))
                options.append(ex.seq(key, masks.layout.colon, masks.value(value_schemas)))
        member = ex.alt(*options)
        return member if member is ex.NOTHING else ex.link(self._place, member)

    def _classes(self, keys: Expr) -> list[tuple[Expr, list[Schema]]]:
        """Sets of keys, each with the schemas of its values."""
        strings, schemas = self._masks.strings, self._shape.schemas
        patterns = list(
            dict.fromkeys(p for each in stated(schemas, "patternProperties") for p in each)
        )
        classes: list[tuple[Expr, list[Pattern]]] = [(keys, [])]
        for pattern in patterns:
            split = [
                *(
                    (ex.and_(k, strings.matching(pattern)), [*found, pattern])
                    for k, found in classes
                ),
                *((ex.and_(k, strings.not_matching(pattern)), found) for k, found in classes),
            ]
            classes = [each for each in split if not strings.is_empty(each[0])]
            if len(classes) > _MAX_CLASSES:
                self._masks.is_exact = False
                unmatched = ex.and_(keys, *map(strings.not_matching, patterns))
                return [(unmatched, stated(schemas, "additionalProperties"))] + [
                    (ex.and_(keys, strings.matching(each)), _of_patterns(schemas, [each]))
                    for each in patterns
                ]
        return [
            (texts, _of_patterns(schemas, found) + _additional(schemas, found))
            for texts, found in classes
        ]


def _of_patterns(schemas: Sequence[Schema], matched: list[Pattern]) -> list[Schema]:
    by_pattern = stated(schemas, "patternProperties")
    return [each[pattern] for each in by_pattern for pattern in matched if pattern in each]


def _additional(schemas: Sequence[Schema], matched: list[Pattern]) -> list[Schema]:
    unmatched = [each for each in schemas if not _of_patterns([each], matched)]
    return stated(unmatched, "additionalProperties")
