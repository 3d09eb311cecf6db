"""JSON values as this package holds them: a number is an `int` or a `Decimal`, never a float."""

import json
from collections.abc import Hashable, Mapping
from decimal import Decimal, InvalidOperation
from typing import Any

Number = int | Decimal

# Each value is of exactly one kind. A "fraction" is a number that is no integer.
NUMBERS = frozenset({"integer", "fraction"})
KINDS = NUMBERS | {"null", "boolean", "string", "array", "object"}
_KIND_OF_TYPE = {type(None): "null", bool: "boolean", int: "integer", str: "string", list: "array"}
_MAX_INT_DIGITS = 600  # Python can be set to refuse to convert more


def parse(text: str) -> Any:
    try:
        return json.loads(text, parse_float=Decimal, parse_int=_integer, parse_constant=Decimal)
    except InvalidOperation:
        raise ValueError("a number's exponent is too large") from None


def copied(value: Any) -> Any:
    """A copy of Python's data. What JSON has no type for stays as it is: see `is_json`."""
    if isinstance(value, Mapping):
        return {str(name): copied(each) for name, each in value.items()}
    if isinstance(value, list | tuple):
        return [copied(each) for each in value]
    return Decimal(repr(float(value))) if isinstance(value, float) else value


def below(place: str, step: str | int) -> str:
    """The JSON pointer to a member or an item."""
    return f"{place}/{str(step).replace('~', '~0').replace('/', '~1')}"


def is_json(value: Any) -> bool:
    if isinstance(value, list | dict):
        return all(map(is_json, value.values() if isinstance(value, dict) else value))
    return value.is_finite() if isinstance(value, Decimal) else type(value) in _KIND_OF_TYPE


def is_number(value: Any) -> bool:
    return type(value) is int or (isinstance(value, Decimal) and not value.is_nan())


def kind_of(value: Any) -> str:
    if isinstance(value, Decimal):
        return "integer" if value == value.to_integral_value() else "fraction"
    return _KIND_OF_TYPE.get(type(value), "object")


def identity(value: Any) -> Hashable:
    """Something equal for values that JSON Schema calls equal, such as 1 and 1.0, but not true."""
    if isinstance(value, list):
        return tuple(map(identity, value))
    if isinstance(value, dict):
        return frozenset((name, identity(each)) for name, each in value.items())
    return (bool, value) if isinstance(value, bool) else value


def _integer(digits: str) -> Number:
    return int(digits) if len(digits) <= _MAX_INT_DIGITS else Decimal(digits)
