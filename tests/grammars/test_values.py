"""Making a `Grammar`, and the arguments that go with one."""

import copy
import json
import math
import pickle

import psutil
import pytest

from genlm.backend import Grammar
from genlm.backend.llm._grammars import time_limit, trial

from ..support.engines import wait_until

on_mock = pytest.mark.parametrize("backend", ["mock"])
DOUBLING = "".join(f"r{n}: r{n + 1} r{n + 1}\n" for n in range(60))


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


@pytest.mark.parametrize(
    ("kind", "argument", "message"),
    [
        ("regex", "(a", "not valid in Python: missing \\)"),
        ("regex", "a\\", "bad escape"),
        ("regex", r"\p{Colour}", "no Unicode property 'Colour'"),
        ("regex", r"[^\s\S]", "no text matches"),
        ("regex", "(?=a)b", "no text matches"),
        ("regex", "\ud800", "surrogate"),
        ("lark", "start: a\n\na: other", "line 3 .* unknown name 'other'"),
        ("lark", "", "start"),
        ("lark", 'start: "a', "line 1 .* closed string"),
        ("lark", "start: /(/", "line 1 .* not valid in Python"),
        ("lark", 'start: A\nA: "a" A?', "'A' refers to itself"),
        ("lark", 'start: A\nA: "a" start', "cannot hold the rule 'start'"),
        ("lark", 'start: "a"\nstart: "b"', "defined twice"),
        ("lark", "start: A\n%import other.A", "nothing else can be imported"),
        ("lark", "start: a\na[temperature=0.5]: /a+/", "temperature"),
        ("lark", 'start: "[" %json {"type": "string", "maxlength": 2}', "'maxlength'"),
        ("lark", 'start: a "b"\na[stop="END"]: /[a-z]*/', "use suffix"),
        ("lark", "start: a\na[lazy]: /a(?<!b)/", "look-around"),
        ("lark", 'start: /[AB]/ more\nmore: " and" more', "'more' has no base case"),
        ("lark", '# sums\nwhole-number ::= "1"', "Grammar.gbnf"),
        ("gbnf", 'start: "a"', "Grammar.lark"),
        ("gbnf", 'start ::= "a"', "no rule named 'root'"),
        ("gbnf", 'root ::= "a"\n  other', "line 2 .* unknown name 'other'"),
        ("gbnf", r"root ::= [\d]", "unknown escape"),
        ("gbnf", "root ::= !<a>", "negated token"),
        ("text", "", "empty"),
        ("token", "", "empty"),
        ("choice", [], "at least one"),
    ],
)
def test_a_bad_grammar_is_refused_with_the_cause(kind, argument, message):
    with pytest.raises(ValueError, match=message):
        getattr(Grammar, kind)(argument)


def test_lark_strings_and_comments_are_not_taken_for_options():
    Grammar.lark('start: "temperature=" /temperature=%json \\{/ "%json {" # temperature=1')


@pytest.mark.parametrize(
    ("kind", "make", "message"),
    [
        ("regex", lambda: "[01]-{1000000000}", "over 250,000"),
        ("regex", lambda: "a{0,4000000000}", "bound is over"),
        ("regex", lambda: "(" * 5000 + ")" * 5000, "too deeply"),
        ("gbnf", lambda: "root ::= " + "(" * 5000, "too deeply"),
        ("lark", lambda: 'start: "' + r"\"a\", " * 100_000, "closed string"),
        ("regex", lambda: r"\p{L" * 200_000, "not valid in Python"),
        ("regex", lambda: "a" * (trial.MAX_BYTES + 1), "too large"),
        ("choice", lambda: iter(lambda: "a", None), "too large"),
        ("lark", lambda: "start: r0\n" + DOUBLING + 'r60: "a"', "over 250,000"),
        ("lark", lambda: "start: R0\n" + DOUBLING.upper() + "R60: /[ab]/", "over 250,000"),
    ],
)
def test_a_grammar_past_a_limit_is_refused_and_does_no_harm(kind, make, message):
    with pytest.raises(ValueError, match=message) as error:
        getattr(Grammar, kind)(make())
    assert len(str(error.value)) < 800
    Grammar.choice([message])


def test_our_own_compiler_has_a_time_limit(monkeypatch):
    monkeypatch.setattr(time_limit, "CPU_SECONDS", 0.05)
    with pytest.raises(ValueError, match=r"more than 0\.05 s"):
        Grammar.lark('start: t{"a"}\nt{x}: x | t{(x "b")}')  # a template that never repeats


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
