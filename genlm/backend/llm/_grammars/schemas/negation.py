"""The ways in which a value can fail a schema."""

from collections.abc import Iterator
from typing import Any

from .schema import ANY, NONE, Schema, of_kind
from .values import KINDS, NUMBERS

_OPPOSITE_BOUNDS = {"minimum": "exclusiveMaximum", "maximum": "exclusiveMinimum"}
_OPPOSITE_BOUNDS |= {opposite: bound for bound, opposite in _OPPOSITE_BOUNDS.items()}
_COUNTED = {"Length": "string", "Items": "array", "Properties": "object"}
_ABOUT_ITEMS = {"items", "prefixItems", "uniqueItems", "unevaluatedItems"}
_ABOUT_PROPERTIES = {"patternProperties", "additionalProperties", "unevaluatedProperties"}
_ABOUT_PROPERTIES |= {"propertyNames"}


def negated(schema: Schema) -> Schema:
    return Schema(schema.place, {"not": schema})


def both(*schemas: Schema) -> Schema:
    return Schema(schemas[0].place, {"allOf": list(schemas)})


def failures(schema: Schema) -> list[Schema]:
    """Schemas that between them hold every value that this one rejects, and maybe others."""
    return [way for keyword, value in schema.items() for way in _failures(schema, keyword, value)]


def _failures(schema: Schema, keyword: str, value: Any) -> Iterator[Schema]:
    place = schema.place
    if keyword == "type":
        yield Schema(place, {"type": KINDS - value})
    elif keyword == "enum":
        yield Schema(place, {"excluded": value})
    elif keyword in _OPPOSITE_BOUNDS:
        yield Schema(place, {"type": NUMBERS, _OPPOSITE_BOUNDS[keyword]: value})
    elif keyword == "multipleOf":
        yield Schema(place, {"type": NUMBERS})
    elif (noun := keyword[3:]) in _COUNTED:
        other = {f"max{noun}": value - 1} if keyword[:3] == "min" else {f"min{noun}": value + 1}
        if min(other.values()) >= 0:
            yield of_kind(place, _COUNTED[noun], other)
    elif keyword == "pattern":
        yield of_kind(place, "string", {"excludedPattern": value})
    elif keyword in ("format", "numberText"):
        yield of_kind(place, "string")
    elif keyword in _ABOUT_ITEMS:
        yield of_kind(place, "array", {"minItems": 1})
    elif keyword == "contains":
        is_plain = schema.get("minContains", 1) == 1 and "maxContains" not in schema
        yield of_kind(place, "array", {"items": negated(value)} if is_plain else None)
    elif keyword in _ABOUT_PROPERTIES:
        yield of_kind(place, "object", {"minProperties": 1})
    elif keyword == "required":
        yield from (of_kind(place, "object", {"properties": {name: NONE}}) for name in value)
    elif keyword == "properties":
        for name, each in value.items():
            yield of_kind(place, "object", {"required": [name], keyword: {name: negated(each)}})
    elif keyword == "dependentSchemas":
        for name, each in value.items():
            yield of_kind(place, "object", {"required": [name], "not": each})
    elif keyword == "not":
        yield value
    elif keyword == "allOf":
        yield from map(negated, value)
    elif keyword == "anyOf":
        yield both(ANY, *map(negated, value))
    elif keyword == "then":
        yield both(schema["if"], negated(value))
    elif keyword == "else":
        yield both(negated(schema["if"]), negated(value))
    elif keyword not in ("if", "minContains", "maxContains"):
        yield ANY
