"""Restates `unevaluatedProperties` and `unevaluatedItems` in keywords that masks can follow.

Whatever some subschema might evaluate is left alone, so the result may allow too much.
"""

from collections.abc import Iterator, Sequence

from .schema import ANY, Schema, stated


def property_schemas(schemas: Sequence[Schema]) -> Iterator[Schema]:
    for schema, applied in _limiting(schemas, "unevaluatedProperties", "additionalProperties"):
        keywords = {
            keyword: {key: ANY for keys in stated(applied, keyword) for key in keys}
            for keyword in ("properties", "patternProperties")
        }
        others = {"additionalProperties": schema["unevaluatedProperties"]}
        yield Schema(schema.place, {**keywords, **others})


def item_schemas(schemas: Sequence[Schema]) -> Iterator[Schema]:
    for schema, applied in _limiting(schemas, "unevaluatedItems", "items"):
        length = max(map(len, stated(applied, "prefixItems")), default=0)
        rest = Schema(
            schema.place, {"anyOf": [schema["unevaluatedItems"], *stated(applied, "contains")]}
        )
        yield Schema(schema.place, {"prefixItems": [ANY] * length, "items": rest})


def _limiting(
    schemas: Sequence[Schema], keyword: str, catch_all: str
) -> Iterator[tuple[Schema, list[Schema]]]:
    """Each schema whose keyword may have something left to judge, with all that it applies."""
    for schema in schemas:
        if keyword in schema:
            applied, seen = [schema], {schema}
            for each in applied:
                new = [inner for inner in dict.fromkeys(each.in_place()) if inner not in seen]
                seen.update(new)
                applied += new
            if not stated(applied, catch_all) and not stated(applied[1:], keyword):
                yield schema, applied
