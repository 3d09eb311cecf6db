"""Builds the expression that holds at least the valid texts of a schema."""

from collections.abc import Iterable, Sequence
from decimal import Decimal
from typing import Any

from .. import expressions as ex
from ..expressions import Expr
from . import arrays, numbers, objects
from .layout import Layout
from .schema import Schema, stated
from .shapes import Shape, Shapes, flattened
from .strings import Strings
from .values import NUMBERS, is_number, kind_of
from .verdict import is_valid

_WORDS = {None: "null", True: "true", False: "false"}
_KEYWORDS = {
    **dict.fromkeys(NUMBERS, numbers.KEYWORDS),
    "string": {"minLength", "maxLength", "format"},
    "array": arrays.KEYWORDS | {"minContains", "maxContains"},
    "object": objects.KEYWORDS,
}
_Schemas = tuple[Schema, ...]


class Masks:
    """Builds the mask of one document.

    Attributes:
        is_exact: Whether every text of the mask is valid. It is final once `build` has returned.
        dead_ends: The places that need a value and allow none.
    """

    def __init__(self, layout: Layout, draft: int) -> None:
        self.layout, self.strings, self.is_exact = layout, Strings(), True
        self.dead_ends: list[str] = []
        self._point_makes_fraction = draft <= 4
        self._shapes = Shapes()
        self._values: dict[_Schemas, Expr] = {}
        self._numbers: dict[tuple[_Schemas, bool, Expr], Expr] = {}
        self._arrays: dict[_Schemas, Expr] = {}
        self._objects: dict[_Schemas, Expr] = {}
        self._unfinished: list[tuple[ex.Rule, list[Shape]]] = []

    def build(self, root: Schema) -> Expr:
        texts = self.value([root])
        while self._unfinished:
            rule, shapes = self._unfinished.pop()
            rule.body = self._of_shapes(shapes, rule.name)
        self.is_exact &= self.strings.is_exact and self._shapes.is_exact
        return texts

    def value(self, schemas: Iterable[Schema]) -> Expr:
        """The values that meet all the schemas. Containers get a rule, which `build` fills."""
        if (schemas := flattened(schemas)) not in self._values:
            shapes = self._shapes.of(schemas)
            place = schemas[0].place if schemas else "#"
            if any(each.values is None and each.kinds & {"array", "object"} for each in shapes):
                rule = self._values[schemas] = ex.link(place)
                self._unfinished.append((rule, shapes))
            else:
                self._values[schemas] = self._of_shapes(shapes, place)
        return self._values[schemas]

    def names(self, schemas: Sequence[Schema]) -> Expr:
        """The characters of the strings that meet all the schemas."""
        options = []
        for shape in self._shapes.of(schemas):
            if shape.values is not None:
                options += [ex.literal(v) for v in self._valid_values(shape) if isinstance(v, str)]
            elif "string" in shape.kinds:
                excluded = (ex.literal(each) for each in _excluded(shape) if isinstance(each, str))
                options.append(ex.and_(self.strings.of(shape.schemas), ex.not_(ex.alt(*excluded))))
        return ex.alt(*options)

    def listed_values(self, schemas: Sequence[Schema]) -> list[Expr] | None:
        """The texts of each value that meets the schemas, if an `enum` lists them all."""
        match self._shapes.of(schemas):
            case [shape] if shape.values is not None:
                return [self._constant(each) for each in self._valid_values(shape)]
        return None

    def _of_shapes(self, shapes: Sequence[Shape], place: str) -> Expr:
        options, strings = [], []
        for shape in shapes:
            if shape.values is not None:
                values, is_integer = self._valid_values(shape), "fraction" not in shape.kinds
                strings += [each for each in values if isinstance(each, str)]
                others = [each for each in values if not isinstance(each, str)]
                plain = [numbers.spellings(each, is_integer) for each in others if is_number(each)]
                options.append(numbers.lexeme(ex.alt(*plain)))
                options += [self._constant(each) for each in others if not is_number(each)]
                continue
            options += self._scalars(shape)
            if "array" in shape.kinds:
                if (about := _about(shape, arrays.KEYWORDS)) not in self._arrays:
                    self._arrays[about] = arrays.arrays(self, about, place)
                options.append(self._arrays[about])
            if "object" in shape.kinds:
                if (about := _about(shape, objects.KEYWORDS)) not in self._objects:
                    self._objects[about] = objects.Objects(self, about, place).texts()
                options.append(self._objects[about])
        return ex.alt(self.layout.these_strings(strings), *options)

    def _scalars(self, shape: Shape) -> list[Expr]:
        excluded, options = _excluded(shape), []
        for value in _WORDS:
            kind = "null" if value is None else "boolean"
            if kind in shape.kinds and not any(each is value for each in excluded):
                options.append(self._constant(value))
        if "string" in shape.kinds:
            without = [each for each in excluded if isinstance(each, str)]
            options.append(self.layout.strings(self.strings.of(shape.schemas), without))
        if shape.kinds & NUMBERS:
            unwanted = numbers.all_of(filter(is_number, excluded))
            if "integer" not in shape.kinds:
                unwanted = numbers.integers(with_point=not self._point_makes_fraction)
            key = _about(shape, numbers.KEYWORDS), "fraction" not in shape.kinds, unwanted
            if key not in self._numbers:
                allowed = numbers.Numbers(*key[:2])
                self._numbers[key] = allowed.texts(unwanted)
                self.is_exact &= allowed.is_exact
            options.append(self._numbers[key])
        return options

    def _valid_values(self, shape: Shape) -> list[Any]:
        assert shape.values is not None
        values = list(shape.values.values())
        if "integer" not in shape.kinds and not self._point_makes_fraction:
            values = [each for each in values if kind_of(each) != "integer"]
        if self._point_makes_fraction and any(map(_has_decimal, values)):
            self.is_exact = False  # whether it is valid may depend on its spelling
        for pattern in stated(shape.schemas, "pattern"):  # much faster than a validator would
            values = [each for each in values if not isinstance(each, str) or pattern.search(each)]
        for schema in shape.schemas:  # without its choices, which the shape has made
            for kind, keywords in _KEYWORDS.items():
                if own := {name: schema[name] for name in schema if name in keywords}:
                    is_own = own.keys().isdisjoint(("unevaluatedItems", "unevaluatedProperties"))
                    test = Schema(schema.place, own) if is_own else schema
                    values = [v for v in values if kind_of(v) != kind or is_valid(test, v)]
        return values

    def _constant(self, value: Any) -> Expr:
        layout = self.layout
        if isinstance(value, str):
            return layout.these_strings([value])
        if is_number(value):
            return numbers.lexeme(numbers.spellings(value))
        if not isinstance(value, list | dict):
            return ex.lexeme(ex.literal(_WORDS[value]))
        parts: list[Expr] = []
        for key in value if isinstance(value, dict) else range(len(value)):
            name = [self._constant(key), layout.colon] if isinstance(key, str) else []
            parts += [layout.comma, *name, self._constant(value[key])]
        content = ex.seq(*parts[1:]) if value else ex.NOTHING
        return layout.bracketed("{}" if isinstance(value, dict) else "[]", content, not value)


def _about(shape: Shape, keywords: set[str]) -> _Schemas:
    return tuple(each for each in shape.schemas if not keywords.isdisjoint(each))


def _excluded(shape: Shape) -> list[Any]:
    return [value for each in stated(shape.schemas, "excluded") for value in each.values()]


def _has_decimal(value: Any) -> bool:
    if isinstance(value, list | dict):
        return any(map(_has_decimal, value.values() if isinstance(value, dict) else value))
    return isinstance(value, Decimal)
