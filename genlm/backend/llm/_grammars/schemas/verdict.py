"""Judges values with the `jsonschema` library, which is imported only when it is first needed.

Some keywords are ours, so that patterns have a time limit and numbers are exact.
"""

import functools
from collections.abc import Callable, Iterator
from decimal import Decimal
from typing import Any

from ..expressions import Judge
from ..time_limit import CPU_SECONDS, TooSlowError, check_time, time_limit, untimed
from .schema import Schema
from .values import Number, identity, kind_of, parse

Errors = Iterator[Any]  # of `jsonschema.ValidationError`


def judge_of(schema: Schema, draft: int) -> Judge:
    """A judge of JSON texts. It raises `ValueError` for one that it cannot judge in time."""
    return functools.partial(_objection, _validator_class(draft <= 4)(schema))


def _objection(validator: Any, text: str) -> str | None:
    try:
        with time_limit():
            try:
                error = next(validator.iter_errors(parse(text)), None)
            except RecursionError:
                raise ValueError("the text is nested too deeply to be judged") from None
    except TooSlowError:
        raise ValueError(f"the schema takes over {CPU_SECONDS} s to judge {text!r:.80}") from None
    if error is None:
        return None
    if error.validator == "type" and not error.validator_value:
        return f"the schema allows no value at {error.json_path:.200}"
    return (
        f"the value at {error.json_path:.200} fails the schema's {error.validator!r} "
        f"at {error.schema.place:.200}"
    )


def is_valid(schema: Schema, value: Any) -> bool:
    return bool(_validator_class(False)(schema).is_valid(value))


def property_schemas(schema: Schema, name: str) -> list[Schema]:
    """The subschemas that a schema's own keywords apply to one property."""
    patterns = schema.get("patternProperties", {})
    found = [each for pattern, each in patterns.items() if pattern.search(name)]
    if name in schema.get("properties", ()):
        return [schema["properties"][name], *found]
    if found or "additionalProperties" not in schema:
        return found
    return [schema["additionalProperties"]]


@functools.cache
def _validator_class(point_makes_fraction: bool) -> Any:
    """Up to draft 4, 1.0 is no integer."""
    with untimed():
        import jsonschema

    def has_type(_: Any, kinds: frozenset[str], value: Any) -> bool:
        if point_makes_fraction and isinstance(value, Decimal) and value.as_tuple().exponent:
            return "fraction" in kinds
        return kind_of(value) in kinds

    def asserting(kind: str | None, holds: Callable[[Any, Any, Any], bool]) -> Any:
        def keyword(validator: Any, argument: Any, value: Any, _: Schema) -> Errors:
            check_time()
            applies = kind is None or validator.is_type(value, kind)
            if applies and not holds(validator, argument, value):
                yield jsonschema.ValidationError("")

        return keyword

    keywords = {
        "type": asserting(None, has_type),
        "enum": asserting(None, lambda _, values, value: identity(value) in values),
        # The library's own collect every error of every option, which takes exponential time.
        "anyOf": asserting(None, lambda v, options, value: any(_passes(v, options, value))),
        "oneOf": asserting(None, lambda v, options, value: sum(_passes(v, options, value)) == 1),
        "multipleOf": asserting("number", lambda _, step, number: _is_multiple(number, step)),
        "pattern": asserting("string", lambda _, pattern, text: pattern.search(text)),
        "format": asserting("string", lambda _, known, text: known.holds(text)),
        "uniqueItems": asserting("array", lambda _, __, a: len({*map(identity, a)}) == len(a)),
        "allOf": _all_of,
        "patternProperties": _pattern_properties,
        "additionalProperties": _other_properties,
        "unevaluatedProperties": _unevaluated_properties,
    }
    return jsonschema.validators.extend(jsonschema.Draft202012Validator, keywords)


def _passes(validator: Any, schemas: list[Schema], value: Any) -> Iterator[bool]:
    return (next(validator.descend(value, each), None) is None for each in schemas)


def _is_multiple(number: Number, step: Number) -> bool:
    # Without dividing, since an exponent may be huge. Beyond the step's bits, more 10s add nothing.
    (digits, exponent), (divisor, step_exponent) = _scientific(number), _scientific(step)
    shift = exponent - step_exponent
    if shift < 0:
        return not digits or (-shift < digits.bit_length() and not digits % (divisor * 10**-shift))
    return not digits * 10 ** min(shift, divisor.bit_length()) % divisor


def _scientific(number: Number) -> tuple[int, int]:
    _, digits, exponent = Decimal(number).as_tuple()
    return int(Decimal((0, digits, 0))), int(exponent)


def _all_of(validator: Any, schemas: list[Schema], value: Any, _: Schema) -> Errors:
    check_time()
    for schema in schemas:
        yield from validator.descend(value, schema)


def _pattern_properties(validator: Any, patterns: Any, value: Any, _: Schema) -> Errors:
    for name in value if isinstance(value, dict) else ():
        for pattern, schema in patterns.items():
            if pattern.search(name):
                yield from validator.descend(value[name], schema, path=name)


def _other_properties(validator: Any, others: Schema, value: Any, schema: Schema) -> Errors:
    for name in value if isinstance(value, dict) else ():
        if name not in schema.get("properties", ()) and not any(
            pattern.search(name) for pattern in schema.get("patternProperties", ())
        ):
            yield from validator.descend(value[name], others, path=name)


def _unevaluated_properties(validator: Any, others: Schema, value: Any, schema: Schema) -> Errors:
    if isinstance(value, dict):
        evaluated = _evaluated(validator, schema, value)
        for name in value:
            if name not in evaluated:
                yield from validator.descend(value[name], others, path=name)


def _evaluated(validator: Any, schema: Schema, value: dict[str, Any]) -> set[str]:
    """The names that a schema evaluates, leaving aside its own `unevaluatedProperties`."""
    names = {name for name in value if property_schemas(schema, name)}
    applied = [each for name in ("allOf", "anyOf", "oneOf") for each in schema.get(name, ())]
    applied += [each for name, each in schema.get("dependentSchemas", {}).items() if name in value]
    if "if" in schema:
        branch = ("if", "then") if all(_passes(validator, [schema["if"]], value)) else ("else",)
        applied += [schema[name] for name in branch if name in schema]
    for each, passes in zip(applied, _passes(validator, applied, value), strict=True):
        if passes and "unevaluatedProperties" in each:
            return set(value)
        if passes:
            names |= _evaluated(validator, each, value)
    return names
