"""Random schemas against `jsonschema`, and random ranges against exact arithmetic."""

import itertools
import json
import random
from decimal import Decimal
from fractions import Fraction

import jsonschema

from genlm.backend import Grammar

from ..support.grammar_texts import random_texts

NAMES = ["a", "ab", 'é"']
STRINGS = ["", "a", "b", "ab", "ba", "abb", "é", 'a"', "\n", "\x01\\", "1"]
SCALARS = [None, True, False, -6, -1, 0, 1, 2, 3, 10, 15, -0.5, 0.25, 1.5, *STRINGS]
PATTERNS = ["a", "^a", r"b\Z", r"^[ab]*\Z", '[^a"]', r"^.\Z", r"^(?!a)", r"(.)\1", r"\d|\\"]
TYPES = ["null", "boolean", "integer", "number", "string", "array", "object"]
DRAFTS = {
    3: jsonschema.Draft3Validator,
    4: jsonschema.Draft4Validator,
    7: jsonschema.Draft7Validator,
    2020: jsonschema.Draft202012Validator,
}


def random_value(rng, depth=2):
    kind = rng.randrange(3) if depth else 0
    parts = [random_value(rng, depth - 1) for _ in range(rng.randrange(4) * bool(kind))]
    keys = rng.sample([*NAMES, "b"], len(parts))
    return [rng.choice(SCALARS), parts, dict(zip(keys, parts, strict=True))][kind]


def random_schema(rng, draft, depth=3, may_refer=False):
    def same():
        return random_schema(rng, draft, depth - 1, may_refer)

    def part():
        return random_schema(rng, draft, depth - 1, True)

    def names():
        return rng.sample(NAMES, rng.randint(1, 2))

    def flag():
        return rng.random() < 0.5

    def one(keywords, make):
        return lambda: {rng.choice(keywords.split()): make()}

    bounds = [-1, 0, 0.25, 2, 10]
    anywhere = [
        *[one("type", lambda: rng.choice(TYPES))] * 3,
        one("type", lambda: rng.sample(TYPES, 3)),
        one("enum", lambda: [random_value(rng, rng.randrange(2)) for _ in range(4)]),
        one("minimum maximum", lambda: rng.choice(bounds)),
        one("multipleOf" if draft > 3 else "divisibleBy", lambda: rng.choice([0.5, 1.5, 2, 3, 5])),
        one("minLength maxLength minItems maxItems", lambda: rng.randrange(4)),
        one("pattern", lambda: rng.choice(PATTERNS)),
        one("uniqueItems", flag),
        *[one("$ref", lambda: "#")] * may_refer,
    ]
    nested = [
        *[one("properties", lambda: {name: part() for name in names()})] * 3,
        one("patternProperties", lambda: {rng.choice(PATTERNS[:-2]): part() for _ in "12"}),
        one("additionalProperties", lambda: flag() and part()),
        one("items", part),
    ]
    if draft == 3:
        nested += [
            one("type disallow extends", lambda: [same(), same()]),
            one("properties", lambda: {name: part() | {"required": True} for name in names()}),
        ]
    else:
        anywhere += [one("required", names), one("minProperties maxProperties", lambda: 1 + flag())]
        nested += [*[one("allOf anyOf oneOf", lambda: [same(), same()])] * 3, one("not", same)]
    if draft <= 4:
        anywhere.append(lambda: {"maximum": rng.choice(bounds), "exclusiveMaximum": flag()})
    else:
        anywhere.append(one("exclusiveMinimum exclusiveMaximum", lambda: rng.choice(bounds)))
        anywhere.append(one("const", lambda: random_value(rng, 1)))
        nested.append(one("contains propertyNames", part))
        nested.append(lambda: {"if": same(), **{k: same() for k in ("then", "else") if flag()}})
    if draft <= 7:
        nested += [
            lambda: {"items": [part(), part()], "additionalItems": flag() and part()},
            one("dependencies", lambda: {name: same() if flag() else names() for name in names()}),
        ]
    else:
        anywhere.append(one("minContains maxContains", lambda: rng.randrange(3)))
        nested += [
            one("prefixItems", lambda: [part(), part()]),
            one("dependentRequired", lambda: {name: names() for name in names()}),
            one("dependentSchemas", lambda: {name: same() for name in names()}),
            one("unevaluatedProperties unevaluatedItems", lambda: flag() and part()),
        ]
    makers = rng.sample(anywhere + nested * bool(depth), rng.randint(1, max(depth + 1, 2)))
    return {keyword: value for make in makers for keyword, value in make().items()}


def in_every_order(value):
    if isinstance(value, list):
        return map(list, itertools.product(*map(in_every_order, value)))
    if not isinstance(value, dict):
        return [value]
    return (
        dict(zip(keys, parts, strict=True))
        for keys in itertools.permutations(value)
        for parts in itertools.product(*(in_every_order(value[key]) for key in keys))
    )


def compare(seed):
    """How many valid values, invalid values and generated texts the two have agreed on."""
    rng, draft = random.Random(seed), [3, 4, 7, 2020, 2020][seed % 5]
    schema = random_schema(rng, draft)
    schema["$schema"] = DRAFTS[draft].ID_OF(DRAFTS[draft].META_SCHEMA)
    oracle, values = DRAFTS[draft](schema), SCALARS + [random_value(rng) for _ in range(40)]
    valid = [each for each in values if oracle.is_valid(each)]
    try:
        grammar = Grammar.json(schema, separators=[None, (", ", ": ")][seed % 2])
    except ValueError as error:
        assert "no text matches" in str(error) and not valid, schema
        return 0, len(values), 0
    for value in values:
        texts = (json.dumps(each, ensure_ascii=False) for each in in_every_order(value))
        if oracle.is_valid(value):
            assert any(map(grammar.accepts, texts)), (schema, value)
        else:
            assert not any(map(grammar.accepts, itertools.islice(texts, 6))), (schema, value)
    # The oracle would round a number with more digits than a float has.
    texts = [text for text in random_texts(grammar, rng, 6) if is_exact_in_floats(text)]
    for text in texts:
        assert grammar.accepts(text) == oracle.is_valid(json.loads(text)), (schema, text)
    return len(valid), len(values) - len(valid), len(texts)


def is_exact_in_floats(text):
    numbers = []
    json.loads(text, parse_float=numbers.append, parse_int=numbers.append)
    return all(
        len(each) < 12 and (not Decimal(each) or 1e-9 < abs(float(each)) < 1e9) for each in numbers
    )


def test_random_schemas_mean_what_they_do_to_jsonschema():
    valid, invalid, generated = map(sum, zip(*map(compare, range(50)), strict=True))
    assert valid > 1000 and invalid > 800 and generated > 120


def compare_numbers(seed):
    rng = random.Random(seed)
    scale = rng.choice([-9, -3, -2, -1, 0, 0, 0, 2, 20])
    low, high = sorted(
        Decimal(rng.randint(-999, 999) * rng.randrange(3)).scaleb(scale) for _ in "12"
    )
    step = rng.choice([None] * 6 + ["0.01", "0.25", "0.3", "2.5", "2", "5", "7", "60", "100"])
    is_integer, is_open = rng.random() < 0.4, rng.random() < 0.5
    keywords = {"exclusiveMinimum" if is_open else "minimum": low, "multipleOf": step}
    keywords[rng.choice(["maximum", "exclusiveMaximum"])] = high
    keywords = {k: v for k, v in keywords.items() if v is not None and rng.random() < 0.85}
    kind = "integer" if is_integer else "number"
    schema = f'{{"type": "{kind}"' + "".join(f', "{k}": {v}' for k, v in keywords.items()) + "}"
    tests = {
        "minimum": lambda n, limit: n >= limit,
        "exclusiveMinimum": lambda n, limit: n > limit,
        "maximum": lambda n, limit: n <= limit,
        "exclusiveMaximum": lambda n, limit: n < limit,
        "multipleOf": lambda n, limit: not n % limit,
    }

    def is_valid(number):
        holds = all(tests[k](Fraction(number), Fraction(v)) for k, v in keywords.items())
        return holds and not (is_integer and Fraction(number) % 1)

    nudges = [0, 1, Decimal(step or 3), *(Decimal(1).scaleb(scale + n) for n in (-1, 0, 1))]
    near = [
        each + sign * by for each in (low, high, Decimal(0)) for by in nudges for sign in (1, -1)
    ]
    try:
        grammar = Grammar.json(schema)
    except ValueError as error:
        assert "no text matches" in str(error) and not any(map(is_valid, near)), schema
        return 0
    for number in near:
        texts = [f"{number.normalize():f}"]
        if (
            not is_integer
            and "multipleOf" not in keywords
            and len(number.normalize().as_tuple().digits) < 16
        ):
            texts += [repr(float(number)), f"{number:.30f}"]
        assert [grammar.accepts(text) for text in texts] == [is_valid(number)] * len(texts), (
            schema,
            texts,
        )
    texts = random_texts(grammar, rng, 10)
    assert all(is_valid(Decimal(text)) or grammar._has_verdict for text in texts), (schema, texts)
    return len(texts)


def test_random_ranges_and_multiples_are_exact():
    assert sum(map(compare_numbers, range(20))) > 100
