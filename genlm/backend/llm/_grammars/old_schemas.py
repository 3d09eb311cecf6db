"""Refuses the parts of a JSON schema that llguidance would ignore, or enforce only in part."""

import json
import math
import re
from collections.abc import Iterator
from typing import Any

from .old_patterns import with_python_classes, without_nul

_ONE_SCHEMA = {"items", "additionalItems", "additionalProperties"}  # `items` may be a list too
_SCHEMA_LISTS = {"anyOf", "oneOf", "allOf", "prefixItems"}
_SCHEMA_MAPS = {"properties", "patternProperties", "$defs", "definitions"}
_LOWER_BOUNDS, _UPPER_BOUNDS = {"minimum", "exclusiveMinimum"}, {"maximum", "exclusiveMaximum"}
_ENFORCED = {
    *(_ONE_SCHEMA | _SCHEMA_LISTS | _SCHEMA_MAPS | _LOWER_BOUNDS | _UPPER_BOUNDS),
    *("$ref", "$id", "$anchor", "type", "const", "enum", "multipleOf", "minItems", "maxItems"),
    *("required", "minProperties", "maxProperties", "minLength", "maxLength", "pattern", "format"),
}
# These constrain nothing. `$schema` goes too, since under an old draft llguidance skips keywords.
_ANNOTATIONS = {
    *("$schema", "$comment", "id", "title", "description", "default", "examples", "example"),
    *("deprecated", "readOnly", "writeOnly", "contentMediaType", "contentEncoding"),
    "discriminator",
}
_OPTIONS = "x-guidance"
_EXACT = 2**53  # llguidance holds numbers as floats, which have every integer up to this
_KEY = re.compile(rb'(?=[{,]\s*("(?:[^"\\]|\\.)*")\s*:)')
# llguidance's own formats allow the year 0, February 29 in any year, and a 60th second.
_FOURTH = "(0[48]|[2468][048]|[13579][26])"
_YEAR = r"([1-9]\d{3}|0[1-9]\d\d|00[1-9]\d|000[1-9])"
_DATE = rf"^({_YEAR}-((0[13-9]|1[0-2])-|02-([01]|2[0-8]))|(\d\d{_FOURTH}|{_FOURTH}00)-02-29)"
_TIME = r"[^:]*:\d\d:[0-5]"
_STRICTER_FORMATS = {"date": _DATE, "time": f"^{_TIME}", "date-time": _DATE + _TIME}


def prepare_schema(schema: Any) -> Any:
    """The schema as llguidance should get it. Raises `ValueError` for what it would not enforce."""
    if not isinstance(schema, dict) or _OPTIONS not in schema:
        return _prepare(schema, "#")
    rest = dict(schema)
    options = rest.pop(_OPTIONS)
    for name in ("lenient", "coerce_one_of"):
        if isinstance(options, dict) and options.get(name):
            raise ValueError(f"the option {name!r} of {_OPTIONS} lets invalid texts through")
    return _prepare(rest, "#") | {_OPTIONS: options}


def has_disguised_key(text: bytes) -> bool:
    r"""Whether a text has a JSON key with a needless escape, such as `"\u0061"` for `"a"`.

    llguidance takes that for another key, and so would not hold its value to the schema of `a`.
    A key with U+0000 counts too, since `without_nul` keeps patterns from matching it.
    """
    return b"\\" in text and any(b"\\" in key and _is_disguised(key) for key in _KEY.findall(text))


def _is_disguised(key: bytes) -> bool:
    try:
        name = json.loads(key)
    except ValueError:  # it is in other text of a Lark grammar
        return False
    return "\0" in name or json.dumps(name, ensure_ascii=False) != key.decode(errors="replace")


def _prepare(schema: Any, path: str) -> Any:
    if isinstance(schema, bool):
        return schema
    if not isinstance(schema, dict):
        raise ValueError(f"the schema at {path} must be an object or a boolean, not {schema!r:.60}")
    prepared: dict[str, Any] = {}
    if "discriminator" in schema and "oneOf" in schema:
        prepared["type"] = "object"  # then llguidance follows the `$ref`s, and sees them differ
    for keyword, value in schema.items():
        if _constrains_nothing(keyword, value):
            continue
        if why := _why_not_enforced(keyword, value, schema):
            raise ValueError(f"the schema's keyword {keyword!r} at {path} is not enforced: {why}")
        prepared[keyword] = _prepare_value(keyword, value, f"{path}/{keyword}")
    stricter = _STRICTER_FORMATS.get(str(prepared.get("format")))
    if stricter and isinstance(others := prepared.get("allOf", []), list):
        prepared["allOf"] = [*others, {"pattern": stricter}]
    return prepared


def _has_no_negatives(schema: dict[str, Any]) -> bool:
    return any(type(schema.get(key)) in (int, float) and schema[key] >= 0 for key in _LOWER_BOUNDS)


def _constrains_nothing(keyword: str, value: Any) -> bool:
    is_extension = keyword.startswith("x-") and keyword != _OPTIONS
    return keyword in _ANNOTATIONS or is_extension or (keyword, value) == ("uniqueItems", False)


def _why_not_enforced(keyword: str, value: Any, schema: dict[str, Any]) -> str | None:
    if keyword == _OPTIONS:
        return "it counts only at the top of a schema"
    if keyword not in _ENFORCED:
        return "remove it, and check it on the results; or start its name with 'x-' if it is a note"
    is_old_tuple = isinstance(schema.get("items"), list)
    if keyword == ("prefixItems" if is_old_tuple else "additionalItems"):
        return "give prefixItems and a schema as items, or a list as items and additionalItems"
    if keyword == "multipleOf" and not _has_no_negatives(schema):
        return "negative multiples would be lost; give a minimum of 0 or more, or use an enum"
    if keyword == "minProperties" and isinstance(value, int):
        required = schema.get("required")
        if value > 1 + (len(required) if isinstance(required, list) else 0):
            return "keys that are not required may repeat, so only one of them counts"
    if keyword in ("const", "enum") and any(abs(n) > _EXACT for n in _integers(value)):
        return "integers beyond 2**53 would be rounded"
    return None


def _prepare_value(keyword: str, value: Any, path: str) -> Any:
    if keyword in _SCHEMA_MAPS and isinstance(value, dict):
        schemas = {name: _prepare(each, f"{path}/{name}") for name, each in value.items()}
        if keyword != "patternProperties":
            return schemas
        # A narrower pattern would let more values through, so these are Python's throughout.
        return {without_nul(with_python_classes(name)): each for name, each in schemas.items()}
    if (keyword in _SCHEMA_LISTS or keyword == "items") and isinstance(value, list):
        return [_prepare(each, f"{path}/{index}") for index, each in enumerate(value)]
    if keyword in _ONE_SCHEMA:
        return _prepare(value, path)
    if keyword == "pattern" and isinstance(value, str):
        # Validators disagree on whether `\w` holds "é". Allow only what all of them accept.
        return without_nul(with_python_classes(value, only_excluding=True))
    is_bound = keyword in _LOWER_BOUNDS or keyword in _UPPER_BOUNDS
    if is_bound and isinstance(value, int) and _EXACT <= abs(value) < 1e308:
        return math.nextafter(value, math.inf if keyword in _LOWER_BOUNDS else -math.inf)
    return value


def _integers(value: Any) -> Iterator[int]:
    if isinstance(value, int):
        yield value
    elif isinstance(value, list | dict):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _integers(each)
