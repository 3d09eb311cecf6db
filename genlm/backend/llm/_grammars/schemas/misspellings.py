"""Tells a misspelt keyword from a name that is only a note.

Real schemas are full of notes. So a name counts only if it is nearly a keyword that the schema
lacks, and its value would then constrain something.
"""

import functools
import re
from collections.abc import Callable
from typing import Any

from .formats import FORMATS
from .values import is_number

_TYPES = ("null", "boolean", "integer", "number", "string", "array", "object")


def _is_list_of(kind: type) -> Callable[[Any], bool]:
    return lambda value: (
        isinstance(value, list) and bool(value) and all(isinstance(each, kind) for each in value)
    )


def _is_schema(value: Any) -> bool:
    return value is False or (isinstance(value, dict) and bool(value))


def _is_map(value: Any) -> bool:
    return isinstance(value, dict) and _is_list_of(dict)(list(value.values()))


def _is_count(value: Any) -> bool:
    return isinstance(value, int) and value > 0


_NUMERIC, _STRING, _ARRAY, _OBJECT = ("integer", "number"), ("string",), ("array",), ("object",)
# For each keyword, the types that it constrains, and whether a value is one that it would take.
_KEYWORDS: dict[str, tuple[tuple[str, ...], Callable[[Any], bool]]] = {
    "type": (_TYPES, lambda value: value in _TYPES),
    "enum": (_TYPES, _is_list_of(object)),
    "const": (_TYPES, lambda value: not isinstance(value, bool)),
    "$ref": (_TYPES, lambda value: isinstance(value, str) and value.startswith("#/")),
    **dict.fromkeys(("allOf", "anyOf", "oneOf"), (_TYPES, _is_list_of(dict))),
    **dict.fromkeys(("minimum", "maximum", "multipleOf"), (_NUMERIC, is_number)),
    **dict.fromkeys(("exclusiveMinimum", "exclusiveMaximum"), (_NUMERIC, is_number)),
    **dict.fromkeys(("minLength", "maxLength"), (_STRING, _is_count)),
    "pattern": (_STRING, lambda value: isinstance(value, str) and bool(value)),
    "format": (_STRING, lambda value: isinstance(value, str) and value in FORMATS),
    **dict.fromkeys(("minItems", "maxItems", "minContains", "maxContains"), (_ARRAY, _is_count)),
    **dict.fromkeys(("items", "contains", "unevaluatedItems"), (_ARRAY, _is_schema)),
    "prefixItems": (_ARRAY, _is_list_of(dict)),
    "uniqueItems": (_ARRAY, lambda value: value is True),
    "required": (_OBJECT, _is_list_of(str)),
    **dict.fromkeys(("minProperties", "maxProperties"), (_OBJECT, _is_count)),
    **dict.fromkeys(("properties", "patternProperties", "dependentSchemas"), (_OBJECT, _is_map)),
    **dict.fromkeys(("additionalProperties", "unevaluatedProperties"), (_OBJECT, _is_schema)),
    **dict.fromkeys(("propertyNames", "dependentRequired"), (_OBJECT, _is_schema)),
}
_OTHER_WORDS = {"content", "contents", "container", "requires", "cost", "parent", "times", "href"}


def meant_keyword(name: str, schema: dict[str, Any]) -> str | None:
    """The keyword that a name in a schema, which is not one itself, is a misspelling of."""
    for keyword in _near(name):
        types, takes = _KEYWORDS[keyword]
        own = schema.get("type", list(types))
        applies = any(each in types for each in (own if isinstance(own, list) else [own]))
        if keyword not in schema and applies and takes(schema[name]):
            return keyword
    return None


@functools.lru_cache(maxsize=1024)
def _near(name: str) -> tuple[str, ...]:
    if (
        not re.fullmatch(r"(?![xX])[A-Za-z][A-Za-z_ -]{1,30}:?", name.strip())
        or name in _OTHER_WORDS
    ):
        return ()
    plain = _plain(name)
    same = [keyword for keyword in _KEYWORDS if _plain(keyword) == plain]
    return tuple(same or (each for each in _KEYWORDS if _is_one_slip(plain, _plain(each))))


def _plain(name: str) -> str:
    return re.sub("[^a-z]", "", name.lower())


def _is_one_slip(name: str, keyword: str) -> bool:
    """Whether a letter was left out, added, changed or swapped, or a plural made singular."""
    if name == keyword.replace("ies", "y"):
        return True
    same = next((n for n, (a, b) in enumerate(zip(name, keyword, strict=False)) if a != b), None)
    if same is None:
        return abs(len(name) - len(keyword)) == 1
    a, b = name[same:], keyword[same:]
    if a == b[1::-1] + b[2:]:
        return True
    return len(keyword) > 5 and (a[1:] in (b, b[1:]) or a == b[1:])  # short words have neighbours
