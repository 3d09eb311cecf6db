"""Schemas as people write them: what each means, how its texts look, and what is refused."""

import calendar
import json
import math
import random
import socket
import sys
from fractions import Fraction

import jsonschema
import pytest

from genlm.backend import Grammar
from genlm.backend.llm._grammars import patterns

from ..support.grammar_texts import random_texts

DRAFT_3, DRAFT_4, DRAFT_7 = (
    {"$schema": f"http://json-schema.org/draft-0{n}/schema#"} for n in (3, 4, 7)
)
NULL, INTEGER, STRING = {"type": "null"}, {"type": "integer"}, {"type": "string"}
BIGGEST = int(sys.float_info.max) // 10**300 * 10**300
REF_BESIDE = {"definitions": {"n": INTEGER}, "$ref": "#/definitions/n", "minimum": 5}
TREE = {"$id": "tree", "$dynamicAnchor": "node", "items": {"$dynamicRef": "#node"}}
OLD_TREE = {"$id": "tree", "$recursiveAnchor": True, "items": {"$recursiveRef": "#"}}


def chain(count, link):
    definitions = {str(n): link({"$ref": f"#/$defs/{n + 1}"}) for n in range(count)}
    return {"$ref": "#/$defs/0", "$defs": definitions | {str(count): NULL}}


def tagged(tag, **properties):
    properties = {"kind": {"const": tag}, **properties}
    return {"type": "object", "properties": properties, "required": list(properties)}


def check(grammar, valid, invalid):
    assert [text for text in valid.split() if not grammar.accepts(text)] == []
    assert [text for text in invalid.split() if grammar.accepts(text)] == []


@pytest.mark.parametrize(
    ("schema", "valid", "invalid"),
    [
        ({"minimum": 0, "maximum": 0.99}, "0 0.9 0.90 0.99 2.5e-07", "1 0.991 -0.1 1e0"),
        ({"exclusiveMinimum": 0, "maximum": 0.5}, "0.5 0.001", "0 0.0 -0 1e-999"),
        ({"exclusiveMinimum": 0}, f"0.{'0' * 29}1 1e-31 5e-324", f"0.{'0' * 30}1"),
        (
            {"exclusiveMinimum": -1, "exclusiveMaximum": 5},
            f"{math.nextafter(-1, 0)} {math.nextafter(5, 0)}",
            f"-0.{'9' * 17} 4.{'9' * 16}",  # which are read as -1.0 and 5.0
        ),
        ({"exclusiveMinimum": 1, "exclusiveMaximum": 1 + 2**-52}, f"1.{'0' * 15}1", "1"),
        ({"exclusiveMinimum": 2**53}, f"{2**53 + 1}", f"{2**53}"),
        (INTEGER | {"minimum": 1e20, "maximum": 1e21}, f"{10**20} {10**21}", f"{2**63 - 1}"),
        (INTEGER | {"maximum": 2**53 + 3}, f"{2**53 + 3}", f"{2**53 + 4} 1.0"),
        ({"maximum": sys.float_info.max}, f"{BIGGEST} 1.5e+308", f"{2 * BIGGEST} 2e308"),
        ({"multipleOf": 5}, "-1000 -5 0 5.0", "-3 1001 2.5"),
        ({"multipleOf": 0.01}, "0.07 -19.99 3", "0.075"),
        ({"multipleOf": 12345}, "-24690 0", "24691"),
        ({"enum": [2**53 + 1, [1.0]]}, f"{2**53 + 1} [1] [1.0]", f"{2**53} [true]"),
        ({"enum": ["a", "bb", 1], "maxLength": 1, "not": INTEGER}, '"a"', '"bb" 1'),
        (DRAFT_4 | {"const": 1}, "1", "2"),
        (DRAFT_4 | {"contains": "a note", "if": ["a"], "then": False}, "[1]", ""),
        ({"oneOf": [{"const": n % 19} for n in range(20)]}, "1 18", "0 19"),
        ({"definitions": {"a": NULL}, "$ref": "#definitions/a"}, "null", "1"),
        (DRAFT_4 | {"not": INTEGER}, "1.0", "1"),
        ({"minimum": 1, "exclusiveMinimum": True}, "1.5", "1"),
        ({"items": [NULL], "additionalItems": False}, "[null] []", "[1] [null,null]"),
        ({"prefixItems": [NULL], "additionalItems": False}, "[null,1]", "[1]"),
        ({"properties": {"a": {"required": True}}}, '{"a":1}', "{}"),
        ({"dependencies": {"a": ["b"]}}, '{"b":1} {"a":1,"b":1} {"b":1,"a":1}', '{"a":1}'),
        (DRAFT_3 | {"type": "any", "disallow": "null", "format": "time"}, '"10:00:00"', "null"),
        (DRAFT_7 | REF_BESIDE, "1", "null"),
        (REF_BESIDE, "5", "1"),
        (STRING | {"nullable": True, "format": "colour", "maxLength": None}, '"a"', "null"),
        ({"$defs": {"a/b%": NULL}, "$ref": "#/$defs/a~1b%25"}, "null", "1"),
        ({"$defs": {"a": NULL | {"$anchor": "it"}}, "$ref": "#it"}, "null", "1"),
        ({"definitions": {"a": NULL | {"id": "#it"}}, "$ref": "#it"}, "null", "1"),
        ({"$id": "x:/a/b", "$defs": {"a": NULL | {"$id": "x:/c"}}, "$ref": "x:/c"}, "null", "1"),
        ({"$defs": {"a": NULL}, "items": {"$id": "b", "$ref": "#/$defs/a"}}, "[null]", "[1]"),
        ({"$ref": DRAFT_4["$schema"]}, '{"type":"null"}', '{"type":1} {"minLength":-1}'),
        (
            {"$dynamicAnchor": "node", "$ref": "tree", "maxItems": 1, "$defs": {"a": TREE}},
            "[[1]]",
            "[[1,2]]",
        ),
        (
            {"$recursiveAnchor": True, "$ref": "tree", "maxItems": 1, "$defs": {"a": OLD_TREE}},
            "[[1]]",
            "[[1,2]]",
        ),
        ({"minProperties": 2}, '{"a":1,"b":1}', '{"a":1} {"a":1,"a":2}'),
        ({"properties": {"a": NULL}}, r'{"a":null,"b\n":1}', r'{"\u0061":1} {"a":null,"a":1}'),
        ({"patternProperties": {r"^[^\d]\w$": False}}, '{"b":1}', '{"aé":1} {"\\u0000a":1}'),
        ({"patternProperties": dict.fromkeys("abcdef", NULL)}, '{"ab":null,"z":1}', '{"fa":1}'),
        ({"pattern": r'^[^"\\]+$'}, r'"a\t" "\u0000"', r'"a\"" "a\\" "\u0061"'),
        ({"pattern": "^a$"}, '"a"', r'"a\n"'),
        ({"const": "\ud800"}, r'"\ud800"', '""'),
        ({"maxItems": 10**7, "maxLength": 2**31}, '[1,2] "a"', "[1,]"),
        ({"maxItems": 1001}, f"[{'1,' * 1000}1]", f"[{'1,' * 1001}1]"),
        ({"maxLength": 10_001}, f'"{"a" * 10_001}"', f'"{"a" * 10_002}"'),
        ({"format": "email"}, '"a.b@c.d" "a@[IPv6:::1]"', '"a" "a..b@c"'),
        ({"format": "uri"}, '"http://[::1]:80/a%20?b#c" "urn:a"', '"/a" "a:%"'),
        ({"format": "ipv6"}, '"::" "1::1.2.3.4" "1:2:3:4:5:6:7::"', '"1::2::3" "1:2"'),
        ({"format": "time"}, '"10:00:59.5+01:00"', '"10:00:60Z" "10:00:00"'),
        ({"format": "regex"}, '"a+"', '"(a"'),
        ({"format": "idn-hostname"}, '"é.fr"', '"a·l"'),
        ({"x-guidance": {"lenient": True}, "oneOf": [INTEGER, {"minimum": 2}]}, "1 2.5", "2"),
        ({"x-guidance": {"json_allowed_escapes": 'n"\\'}}, r'"\n"', r'"\t" "\u0001"'),
        (chain(2000, lambda ref: ref), "null", "1"),
        ('\ufeff{\r\n"const": 0.10000000000000000001\r\n}\r\n', "0.10000000000000000001", "0.1"),
    ],
    ids=lambda value: f"{value!a:.50}",
)
def test_what_a_schema_means(schema, valid, invalid):
    check(Grammar.json(schema), valid, invalid)


def test_dates_are_real_ones():
    date, moment = (Grammar.json({"format": name}) for name in ("date", "date-time"))
    for year in 0, 4, 1900, 2000, 2023, 2024:
        for day in "02-28", "02-29", "12-31":
            is_real = year > 0 and (day != "02-29" or calendar.isleap(year))
            assert date.accepts(f'"{year:04}-{day}"') == is_real
            assert moment.accepts(f'"{year:04}-{day}T23:59:59Z"') == is_real


@pytest.mark.parametrize(
    "schema",
    [
        {"oneOf": [tagged("a", n=INTEGER), tagged("b", n=NULL)]},
        tagged("a") | {"oneOf": [{"required": ["x"]}, {"required": ["y"]}]},
        {
            "type": "object",
            "properties": {"kind": {"enum": ["a", "b"]}, "n": {}},
            "required": ["kind", "n"],
            "if": tagged("a"),
            "then": {"properties": {"n": NULL}, "required": ["more"]},
            "else": {"properties": {"n": INTEGER}},
        },
        {"type": "array", "items": {"enum": [1, "a", None]}, "uniqueItems": True, "minItems": 2},
        {"type": "array", "items": INTEGER, "contains": {"const": 7}},
        {"type": "object", "allOf": [tagged("a")], "unevaluatedProperties": False},
        {"type": "object", "propertyNames": {"pattern": "^[ab]+$"}, "maxProperties": 1},
        tagged("a") | {"propertyNames": {"const": "kind"}},
        {"type": "number", "multipleOf": 0.7, "minimum": -1000},
        {"type": "string", "format": "email", "maxLength": 9},
    ],
    ids=lambda value: f"{value!a:.50}",
)
def test_the_masks_alone_keep_to(schema):
    texts = random_texts(Grammar.json(schema), random.Random(0), 20, max_bytes=400)
    exact = json.loads(json.dumps(schema), parse_float=Fraction)
    oracle = jsonschema.Draft202012Validator(exact)
    assert len(texts) > 10
    assert [
        text for text in texts if not oracle.is_valid(json.loads(text, parse_float=Fraction))
    ] == []


def test_a_verdict_is_passed_only_where_the_masks_fall_short_and_names_the_place():
    assert not Grammar.json(tagged("a", n=INTEGER | {"maximum": 9}, s=STRING))._has_verdict
    grammar = Grammar.json({"properties": {"tags": {"uniqueItems": True}}})
    assert grammar._objection('{"tags": [1, 1.0]}') == (
        "the value at $.tags fails the schema's 'uniqueItems' at #/properties/tags"
    )


@pytest.mark.parametrize("keyword", ["patternProperties", "propertyNames"])
def test_a_pattern_that_backtracks_does_not_hang_the_verdict(keyword, monkeypatch):
    monkeypatch.setattr(patterns, "MATCH_SECONDS", 0.05)
    slow = r"^(a|aa)+\1$"
    schema = {keyword: {slow: NULL} if keyword == "patternProperties" else {"pattern": slow}}
    with pytest.raises(ValueError, match="backtracks"):
        Grammar.json(schema)._objection(f'{{"{"a" * 80}!":1}}')


def test_choices_that_multiply_are_left_to_the_verdict():
    pairs = [{"anyOf": [{"required": [f"a{n}"]}, {"required": [f"b{n}"]}]} for n in range(30)]
    names = [f"{'ab'[n % 2]}{n}" for n in range(30)]
    grammar = Grammar.json({"properties": dict.fromkeys(names, NULL), "allOf": pairs})
    assert grammar.accepts(json.dumps(dict.fromkeys(names)))
    assert not grammar.accepts(json.dumps(dict.fromkeys(names[:-1])))


def test_recursive_choices_do_not_multiply_without_end():
    options = [{"properties": {name: {"$ref": "#", "minimum": n}}} for n, name in enumerate("aabb")]
    schema = {"oneOf": options, "properties": {key: {"$ref": "#"} for key in "ab"}}
    assert len(Grammar.json({"anyOf": [NULL, schema]})._language._source) < 500_000


def test_a_long_recursive_object_does_not_overflow_the_compilers_stack():
    properties = {f"k{n}": NULL for n in range(600)} | {"next": {"$ref": "#"}}
    check(Grammar.json({"properties": properties}), '{"next":{"k599":null}}', '{"next":{"k5":1}}')


def test_whitespace_is_bounded_with_room_for_indents():
    value = {"a": [], "b": {}}
    for _ in range(15):
        value = {"c": [1, value]}
    grammar = Grammar.json(True)
    for indent in None, 4, "\t":
        assert grammar.accepts(json.dumps(value, indent=indent).replace("\n", "\r\n"))
    assert not any(map(grammar.accepts, ["[\n\n\n]", f"[{' ' * 21}]", f"[\n{' ' * 129}]", " 1"]))

    own = Grammar.json({"x-guidance": {"whitespace_pattern": r"[ \n]{1,8}"}})
    assert [own.accepts("[" + "\n" * n + "]") for n in (0, 8, 9)] == [True, True, False]
    options = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": "}
    fixed = Grammar.json({"x-guidance": options})
    assert fixed.accepts('{"a": [1,2, 3]}') and not fixed.accepts('{"a":1}')


def test_keys_come_in_the_schemas_order():
    base = {"properties": {"a": {}}}
    for schema, text in [
        ({"allOf": [base], "properties": {"b": {}}}, '{"a": 1, "b": 1, "c": 1}'),
        ({"properties": {"b": {}}, "allOf": [base]}, '{"b": 1, "a": 1, "c": 1}'),
    ]:
        grammar = Grammar.json(schema, separators=(", ", ": "))
        assert grammar.accepts(text)
        assert not grammar.accepts(json.dumps(dict(reversed(json.loads(text).items()))))


@pytest.mark.parametrize(
    ("name", "value", "meant"),
    [
        ("max_length", 2, "maxLength"),
        ("maxlength", 2, "maxLength"),
        ("requried", ["a"], "required"),
        ("tpye", "string", "type"),
        ("additionalProperty", False, "additionalProperties"),
        ("minumum", 0, "minimum"),
    ],
)
def test_a_misspelt_keyword_is_refused(name, value, meant):
    with pytest.raises(ValueError, match=f"'{name}' at #/properties/a/items .*write '{meant}'"):
        Grammar.json({"properties": {"a": {"items": {name: value}}}})
    Grammar.json({"properties": {name: {"const": {name: value}, f"x-{name}": value}}})


def test_other_names_are_notes():
    notes = {"name": "a", "optional": True, "readonly": True, "items2": NULL, "_format": "date"}
    notes |= {"$types": ["a"], "enumNames": ["a"], "descripton": "a", "content": NULL, "max": 1}
    notes |= {"Type": "AWS::S3", "maxlength": 1, "additional_properties": True}
    check(Grammar.json(notes | {"type": ["array", "object"]}), '[1] {"a":1}', "1")


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        ("{", "not valid JSON"),
        ("[]", "at # must be an object or a boolean"),
        ({"const": math.nan}, "valid JSON"),
        ('{"const": NaN}', "'const' at # must be valid JSON"),
        ({"enum": {1, 2}}, "not valid JSON"),
        (False, "no text matches"),
        (tagged("a", n=INTEGER | {"minimum": 2, "maximum": 1}), "no text .* property 'n' at #"),
        ({"items": {"type": "text"}}, "'type' at #/items must be among"),
        ({"items": {"pattern": "(a"}}, "'pattern' at #/items is malformed"),
        ({"items": {"maxLength": "2"}}, "'maxLength' at #/items must be a whole number"),
        ({"items": {"required": "false"}}, "'required' at #/items must be a list"),
        ({"multipleOf": 0}, "'multipleOf' at # must be a number above 0"),
        ({"properties": {"a": "string"}}, "at #/properties/a must be an object"),
        ({"items": {"$ref": "#/$defs/missing"}}, "at #/items refers to '#/.defs/missing'"),
        ({"$ref": "#"}, "leads back to it"),
        (tagged("a", next={"$ref": "#"}), "no text matches"),
        ({"items": {"x-guidance": {}}}, "top of a schema"),
        ({"x-guidance": {"flexible": True}}, "no option 'flexible'"),
        ({"x-guidance": {"item_separator": ";"}}, "'item_separator'.* nothing that JSON allows"),
        ('{"items":' * 5000 + "{}" + "}" * 5000, "too deeply"),
    ],
    ids=lambda value: f"{value!a:.40}",
)
def test_a_bad_schema_is_refused_with_the_place(schema, message):
    with pytest.raises(ValueError, match=message):
        Grammar.json(schema)


def test_a_ref_is_never_fetched(tmp_path):
    (tmp_path / "schema.json").write_text("{}")
    with socket.create_server(("127.0.0.1", 0)) as server:
        base = f"http://127.0.0.1:{server.getsockname()[1]}"
        for schema in (
            {"$ref": f"{base}/a.json"},
            {"$id": f"{base}/a.json", "items": {"$ref": "b.json"}},
            {"$ref": (tmp_path / "schema.json").as_uri()},
        ):
            with pytest.raises(ValueError, match="not present"):
                Grammar.json(schema)
        Grammar.json({"$schema": f"{base}/meta"})
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()
