"""The one form that a schema of any draft is read into."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

from .values import KINDS


class Schema(dict[str, Any]):
    """The keywords of draft 2020-12 that constrain a value. Schemas are compared by identity.

    Each subschema is a `Schema`, and `$ref` has become a member of `allOf`, so there may be cycles.
    `const` has become `enum`, and `dependentRequired` has become `dependentSchemas`.

    These keywords have other values than in the standard:
        type: A frozenset of `values.KINDS`.
        enum: A dict of the values, by their `values.identity`.
        pattern, and the keys of patternProperties: A `Pattern`.
        format: A `formats.Format`.

    These are not in the standard, and only masks heed them:
        excluded: Like `enum`, for values that are invalid.
        excludedPattern: A `Pattern` that a string does not match.
        numberText: The schema of the number that a string spells.
    """

    def __init__(self, place: str, keywords: dict[str, Any] | None = None) -> None:
        super().__init__(keywords or {})
        self.place = place

    __hash__ = object.__hash__  # type: ignore[assignment]

    def __eq__(self, other: object) -> bool:
        return self is other

    def __repr__(self) -> str:
        return f"<Schema at {self.place}>"

    def in_place(self) -> Iterator[Schema]:
        """The subschemas that apply to the same value as this, apart from `not`."""
        for keyword in "allOf", "anyOf", "oneOf":
            yield from self.get(keyword, ())
        yield from (self[keyword] for keyword in ("if", "then", "else") if keyword in self)
        yield from self.get("dependentSchemas", {}).values()


ANY = Schema("#")
NONE = Schema("#", {"type": frozenset()})


def of_kind(place: str, kind: str, keywords: dict[str, Any] | None = None) -> Schema:
    assert kind in KINDS
    return Schema(place, {"type": frozenset({kind}), **(keywords or {})})


def stated(schemas: Iterable[Schema], keyword: str) -> list[Any]:
    """The value of a keyword in each schema that has it."""
    return [schema[keyword] for schema in schemas if keyword in schema]


def counts(schemas: Iterable[Schema], noun: str) -> tuple[int, int | None]:
    """The least and the most that all the schemas allow of "Length", "Items" or "Properties"."""
    schemas = list(schemas)
    least = max(stated(schemas, f"min{noun}"), default=0)
    return least, min(stated(schemas, f"max{noun}"), default=None)
