"""Multiplies out a schema's choices, such as `anyOf` and `if`, into shapes that have none.

A choice that would make too many shapes is left out. The shapes then hold too much, never too
little, and the verdict does the rest.
"""

from __future__ import annotations

import functools
from collections import deque
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from ..time_limit import check_time
from .negation import both, failures, negated
from .schema import ANY, NONE, Schema, of_kind, stated
from .values import KINDS, kind_of
from .verdict import property_schemas

_MAX_KEYS = 400  # in all the shapes of one value, where choices multiply
_MAX_SHAPES = 32  # likewise
_MAX_UNION = 2000  # shapes of one value, where choices only add up
_MAX_EXCLUSIVE = 16  # options of a `oneOf` that are kept apart from each other
# Past either of these, a document's choices are made only where they add up.
_MAX_TRIES = 10_000  # options tried
_MAX_GROWTH = 4000  # keys in the shapes that multiplying has added, and 10 for each shape
_DEPTH = 2  # how far into required properties to look for a contradiction
_PLAIN = [["enum"]], [["type"]]  # the keywords of a schema that can fail in just one way


@dataclass(frozen=True)
class _Choice:
    """A value fits at least one of the options."""

    options: list[Schema]
    is_union: bool = False  # from `anyOf` or `oneOf`; the others matter less
    unless: Schema | None = None  # a shape that rules this out has no need of the choice
    test: Schema = ANY  # the `if` that decides it


@dataclass(frozen=True)
class Shape:
    """The values that meet each schema's own keywords, leaving aside its choices."""

    schemas: tuple[Schema, ...] = ()  # in the order that their properties come in
    kinds: frozenset[str] = KINDS
    values: dict[Hashable, Any] | None = None  # if it has an `enum`
    choices: tuple[_Choice, ...] = ()  # that are yet to be made
    is_product: bool = False  # it has had two unions to choose from at once

    @functools.cached_property
    def required(self) -> dict[str, None]:
        return dict.fromkeys(name for names in stated(self.schemas, "required") for name in names)

    @functools.cached_property
    def names(self) -> dict[str, None]:
        """The properties that it names, in order."""
        listed = (name for names in stated(self.schemas, "properties") for name in names)
        return dict.fromkeys(listed) | self.required

    def of_property(self, name: str) -> list[Schema]:
        return [each for schema in self.schemas for each in property_schemas(schema, name)]


def flattened(schemas: Iterable[Schema]) -> tuple[Schema, ...]:
    """The schemas and those in their `allOf`s, without any that says nothing of its own."""
    found: dict[Schema, None] = {}
    seen = set()
    stack = [(each, False) for each in reversed(list(schemas))]
    while stack:
        check_time()
        schema, is_open = stack.pop()
        if is_open or "allOf" not in schema:
            if len(schema) > is_open:
                found[schema] = None
        elif schema not in seen:
            seen.add(schema)
            parts = [(each, False) for each in reversed(schema["allOf"])]
            first = next(name for name in schema if name in ("allOf", "properties"))
            stack += [(schema, True), *parts] if first == "allOf" else [*parts, (schema, True)]
    return tuple(found)


class Shapes:
    """Finds the shapes of the values in one document."""

    def __init__(self) -> None:
        self.is_exact = True
        self._tries = self._growth = 0
        self._choices: dict[Schema, list[_Choice]] = {}
        self._may_hold: dict[tuple[tuple[Schema, ...], int], bool] = {}

    def of(self, schemas: Iterable[Schema]) -> list[Shape]:
        """Shapes that between them hold every value that all the schemas accept."""
        done: list[Shape] = []
        queue = deque(filter(None, [self._extended(Shape(), schemas)]))
        while queue:
            shape = queue.popleft()
            if not shape.choices:
                done.append(shape)
            else:
                queue += self._after_choice(shape, len(done) + len(queue))
        return done

    def _after_choice(self, shape: Shape, others: int) -> list[Shape]:
        choice = max(shape.choices, key=lambda each: each.is_union)
        rest = replace(shape, choices=tuple(each for each in shape.choices if each is not choice))
        adds_up = choice.is_union and not shape.is_product
        has_room = self._tries < _MAX_TRIES and self._growth < _MAX_GROWTH
        if has_room or adds_up:
            if choice.unless is not None and not self._tried(rest, choice.unless):
                return [rest]
            shapes = [found for each in choice.options if (found := self._tried(rest, each))]
            if any(
                each.schemas == rest.schemas and each.choices == rest.choices for each in shapes
            ):
                return [rest]  # it meets an option already
            if len(shapes) <= 1 or (choice.is_union and not others):
                return shapes
            is_timely = choice.is_union or _is_decided_in_time(choice, rest, shapes)
            if adds_up and others + len(shapes) <= _MAX_UNION:
                return shapes
            most = min(_MAX_SHAPES, _MAX_KEYS // (len(rest.names) + 1))
            if is_timely and others + len(shapes) <= most:
                self._growth += (len(shapes) - 1) * (len(rest.names) + 10)
                return shapes
        self.is_exact = False
        return [rest]

    def _tried(self, shape: Shape, option: Schema) -> Shape | None:
        self._tries += 1
        extended = self._extended(shape, [option])
        return extended and self._narrowed(extended, _DEPTH)

    def _extended(self, shape: Shape, schemas: Iterable[Schema]) -> Shape | None:
        """A shape that meets further schemas too, unless there plainly is none."""
        new = tuple(each for each in flattened(schemas) if each not in shape.schemas)
        kinds, values = shape.kinds.intersection(*stated(new, "type")), shape.values
        for allowed in stated(new, "enum"):
            few, many = sorted((allowed, allowed if values is None else values), key=len)
            values = {key: value for key, value in few.items() if key in many}
        if values is not None:
            excluded = stated(shape.schemas + new, "excluded")
            values = {
                key: value
                for key, value in values.items()
                if not any(key in each for each in excluded) and _may_be(value, kinds)
            }
        if not kinds or values == {}:
            return None
        choices = shape.choices + tuple(each for schema in new for each in self._choices_of(schema))
        is_product = shape.is_product or sum(each.is_union for each in choices) > 1
        return Shape(shape.schemas + new, kinds, values, choices, is_product)

    def _narrowed(self, shape: Shape, depth: int) -> Shape | None:
        """A shape without objects, if one of its required properties can have no value."""
        if "object" not in shape.kinds or all(
            self._may_hold_value(flattened(shape.of_property(name)), depth - 1)
            for name in shape.required
        ):
            return shape
        return replace(shape, kinds=kinds) if (kinds := shape.kinds - {"object"}) else None

    def _may_hold_value(self, schemas: tuple[Schema, ...], depth: int) -> bool:
        if (schemas, depth) not in self._may_hold:
            # What `not` excludes outright is the usual way in which two options differ.
            denied = [flattened([each]) for each in stated(schemas, "not")]
            plain = [each[0] for each in denied if [[*one] for one in each] in _PLAIN]
            ways = [failures(each)[0] for each in plain]
            shape = None if () in denied else self._extended(Shape(), [*schemas, *ways])
            self._may_hold[schemas, depth] = bool(
                shape and (not depth or self._narrowed(shape, depth))
            )
        return self._may_hold[schemas, depth]

    def _choices_of(self, schema: Schema) -> list[_Choice]:
        if schema not in self._choices:
            self._choices[schema] = list(_choices(schema))
            if not schema.keys().isdisjoint(("oneOf", "not", "if")):
                self.is_exact = False
        return self._choices[schema]


def _is_decided_in_time(choice: _Choice, before: Shape, shapes: list[Shape]) -> bool:
    """Whether required properties decide a condition before any property that it requires.

    If not, a mask would make the keys that may come next depend on keys that are yet to come, and
    would give an order to keys for which the schema states none.
    """
    tests = flattened([choice.test if choice.unless is None else choice.unless])
    tested = {name for names in stated(tests, "properties") for name in names}
    wanted = {name for shape in shapes for name in shape.required} - before.required.keys() - tested
    if not wanted or not tested or not tested <= before.required.keys():
        return not wanted
    order = list(before.names)
    return wanted.isdisjoint(order[: max(map(order.index, tested))])


def _may_be(value: Any, kinds: frozenset[str]) -> bool:
    kind = kind_of(value)
    return kind in kinds or (kind == "integer" and "fraction" in kinds)  # as 1.0 is, in draft 4


def _with_one_enum(options: list[Schema]) -> list[Schema]:
    """The options of a union, with all that only list values made into one."""
    lists = [each for each in options if each.keys() == {"enum"}]
    if len(lists) < 2:
        return options
    values = {key: value for each in lists for key, value in each["enum"].items()}
    others = [each for each in options if each.keys() != {"enum"}]
    return [Schema(lists[0].place, {"enum": values}), *others]


def _choices(schema: Schema) -> Iterator[_Choice]:
    if "anyOf" in schema:
        yield _Choice(_with_one_enum(schema["anyOf"]), is_union=True)
    if "oneOf" in schema:
        options = schema["oneOf"]
        if len(options) <= _MAX_EXCLUSIVE:
            nots = list(map(negated, options))
            options = [both(each, *nots[:n], *nots[n + 1 :]) for n, each in enumerate(options)]
        yield _Choice(_with_one_enum(options), is_union=True)
    if "not" in schema:
        yield _Choice(failures(schema["not"]), unless=schema["not"])
    if "then" in schema or "else" in schema:
        test = schema["if"]
        yield _Choice(
            [both(test, schema.get("then", ANY)), both(negated(test), schema.get("else", ANY))],
            test=test,
        )
    for name, dependent in schema.get("dependentSchemas", {}).items():
        present = both(of_kind(schema.place, "object", {"required": [name]}), dependent)
        yield _Choice([Schema(schema.place, {"properties": {name: NONE}}), present])
