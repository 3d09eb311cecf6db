"""Making a `Grammar`, and the arguments that go with one."""

import copy
import json
import math
import pickle
import socket
from typing import Literal

import psutil
import pydantic
import pytest

from genlm.backend import Grammar
from genlm.backend.llm._grammars import trial

from ..support.engines import wait_until

on_mock = pytest.mark.parametrize("backend", ["mock"])


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]
    lives: int = pydantic.Field(ge=1, le=9, description="left", deprecated=True)


class Dog(pydantic.BaseModel):
    kind: Literal["dog"]


class Owner(pydantic.BaseModel):
    pet: Cat | Dog = pydantic.Field(discriminator="kind")


def chain(count, link):
    definitions = {str(n): link({"$ref": f"#/$defs/{n + 1}"}) for n in range(count)}
    return {"$ref": "#/$defs/0", "$defs": definitions | {str(count): {}}}


def test_a_grammar_is_a_value():
    schema = {"type": "array", "items": {"enum": [1, 2]}}
    grammar = Grammar.json(schema)
    alike = [
        Grammar.json(json.dumps(schema)),
        pickle.loads(pickle.dumps(grammar)),
        copy.copy(grammar),
    ]
    schema["items"]["enum"].append(3)
    assert {grammar, *alike} == {grammar} and grammar != Grammar.json(schema)
    assert repr(grammar) == '<Grammar {"type": "array", "items": {"enum": [1, 2]}}>'
    with pytest.raises(AttributeError):
        grammar._source = b""


@on_mock
def test_a_pydantic_class(lm):
    grammar = Grammar.json(Owner, separators=(", ", ": "))
    bias = {lm.str_vocab.index("}"): 20}  # it allows further keys
    batch = lm.batch_generate_sync([[1]] * 20, 99, grammar=grammar, logit_bias=bias, seed=0)
    assert {type(Owner.model_validate_json(made.text).pet) for made in batch} == {Cat, Dog}
    assert all(made.text == json.dumps(json.loads(made.text)) for made in batch)


@pytest.mark.parametrize(
    ("kind", "argument", "message"),
    [
        ("regex", "(a", "unclosed group"),
        ("regex", "(?=a)a", "look-around"),
        ("regex", "a\\", "backslash"),
        ("regex", r"[^\s\S]", "no text matches"),
        ("regex", "\ud800", "surrogate"),
        ("lark", "start: other", "unknown name"),
        ("lark", "", "start"),
        ("lark", "start: a\na[temperature=0.5]: /a+/", "temperature"),
        ("lark", 'start: "[" %json {"type": "string", "maxlength": 2}', "'maxlength'"),
        ("lark", 'start: a "b"\na[stop="END"]: /[a-z]*/', "use suffix"),
        ("choice", [], "at least one"),
        ("json", "{", "not valid JSON"),
        ("json", "[]", "object or a boolean"),
        ("json", {"const": math.nan}, "not valid JSON"),
        ("json", {"enum": {1, 2}}, "not valid JSON"),
        ("json", False, "Unsatisfiable"),
        ("json", {"type": "integer", "minimum": 2, "maximum": 1}, "Unsatisfiable"),
        ("json", {"type": "text"}, "Invalid type"),
        ("json", {"$ref": "#/$defs/missing"}, "missing"),
        ("json", {"$ref": "#"}, "no text matches"),
        ("json", {"format": "colour"}, "Unknown format"),
        ("json", {"oneOf": [{"type": "integer"}, {"type": "number"}]}, "use anyOf"),
        ("json", {"x-guidance": {"lenient": True}}, "lenient"),
        ("json", {"x-guidance": {"coerce_one_of": True}}, "coerce_one_of"),
        ("json", {"items": {"x-guidance": {}}}, "top of a schema"),
        ("json", {"prefixItems": [{}], "additionalItems": False}, "'additionalItems'"),
        ("json", {"minProperties": 2}, "may repeat"),
        ("json", {"enum": [[2**53 + 1]]}, "rounded"),
    ],
)
def test_a_bad_grammar_is_refused_with_the_cause(kind, argument, message):
    with pytest.raises(ValueError, match=message):
        getattr(Grammar, kind)(argument)


@pytest.mark.parametrize(
    "keyword",
    ["not", "if", "uniqueItems", "dependencies", "propertyNames", "$dynamicRef", "max_length"],
)
def test_a_keyword_that_is_not_enforced_is_refused_wherever_it_stands(keyword):
    inner = {keyword: True}
    for schema, path in [
        (inner | {"$schema": "http://json-schema.org/draft-04/schema#"}, "#"),
        ({"properties": {"a": {"items": inner}}}, "#/properties/a/items"),
        ({"$defs": {"a": {"anyOf": [{}, inner]}}}, "#/$defs/a/anyOf/1"),
    ]:
        with pytest.raises(ValueError) as error:
            Grammar.json(schema)
        assert f"{keyword!r} at {path} is not enforced" in str(error.value)
    Grammar.json({"properties": {keyword: {"const": inner, "default": inner, "x-note": inner}}})


def test_lark_strings_and_comments_are_not_taken_for_options():
    Grammar.lark('start: "temperature=" /temperature=%json \\{/ "%json {" # temperature=1')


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


@pytest.mark.parametrize(
    ("kind", "make", "message"),
    [
        ("json", lambda: chain(5000, lambda ref: ref), "crashes the compiler"),
        ("json", lambda: {"type": "array", "maxItems": 10**7}, "more than 2 s"),
        ("json", lambda: '{"items":' * 5000 + "{}" + "}" * 5000, "too deeply"),
        ("json", lambda: '{"items":' * 200 + "{}" + "}" * 200, "recursion limit"),
        ("regex", lambda: "a{1000000000}", "lexer error"),
        ("regex", lambda: "a" * (trial.MAX_BYTES + 1), "too large"),
        ("choice", lambda: iter(lambda: "a", None), "too large"),
        ("lark", lambda: 'start: "a" start', "Too many items"),
    ],
)
def test_a_grammar_past_a_limit_is_refused_and_does_no_harm(kind, make, message):
    with pytest.raises(ValueError, match=message) as error:
        getattr(Grammar, kind)(make())
    assert len(str(error.value)) < 800
    Grammar.choice([message])


def test_many_grammars_take_one_process_which_then_ends(monkeypatch):
    before = set(psutil.Process().children())
    for n in range(50):
        Grammar.choice([f"only {n}"])
    assert len(set(psutil.Process().children()) - before) <= 1
    children = [child._process for child in trial._idle]
    wait_until(lambda: all(each.returncode is not None for each in children), 20)
    assert children and not any(psutil.pid_exists(each.pid) for each in children)


@on_mock
def test_bad_arguments(lm):
    grammar, (a, b) = Grammar.regex("[ab]+"), map(lm.str_vocab.index, "ab")
    for call, error, message in [
        (Grammar, TypeError, "Grammar.json"),
        (lambda: Grammar.choice("ab"), TypeError, "list of strings"),
        (lambda: Grammar.choice([1]), TypeError, "a choice must be a string"),
        (lambda: Grammar.json(Dog(kind="dog")), TypeError, "model class"),
        (lambda: Grammar.json({}, separators=(";", ":")), ValueError, "separators"),
    ]:
        with pytest.raises(error, match=message):
            call()
    for settings, error, message in [
        ({"grammar": "[ab]+"}, TypeError, "must be a Grammar"),
        ({"grammar": {"type": "string"}}, TypeError, "must be a Grammar"),
        ({"grammar": [grammar] * 3}, ValueError, "one for each of 2"),
        ({"so_far": [[a]]}, ValueError, "1 entries for 2"),
        ({"so_far": [a, b]}, TypeError, "sequence of token ids"),
        ({"so_far": ["a", "b"]}, TypeError, "not text"),
        ({"so_far": [[500], []]}, ValueError, "out of range"),
        ({"so_far": [[0, a], []]}, ValueError, "after one of stop_ids"),
        ({"so_far": [[a, b, a], []], "stop": "ab"}, ValueError, "after a stop string"),
        ({"logit_bias": [1.0]}, TypeError, "dict by token id"),
        ({"logit_bias": {"1": 1}}, TypeError, "integer token ids"),
        ({"logit_bias": {500: 1}}, ValueError, "out of range"),
        ({"logit_bias": {1: "1"}}, TypeError, "must be a number"),
        ({"logit_bias": {1: 0.0, 2: math.nan}}, ValueError, "nan"),
        ({"logit_bias": {1: math.inf}}, ValueError, "inf"),
    ]:
        with pytest.raises(error, match=message):
            lm.batch_generate_sync([[1], [2]], 3, **settings)
