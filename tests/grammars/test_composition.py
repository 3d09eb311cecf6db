"""Grammars in sequence and side by side, and the tokens that they name."""

import itertools
import pickle
import random
import re

import pytest
import torch

from genlm.backend import Grammar
from genlm.backend.llm import CustomLM
from genlm.backend.llm._grammars import language

from ..support import make_tokenizer

PATTERNS = ["a", "ab", "a+", "[ab]*", "a*b", "(ab)?", "b{1,2}", r"(?P<x>.)(?P=x)", r"\w+(?<!a)"]
TEXTS = ["".join(each) for n in range(6) for each in itertools.product("ab", repeat=n)]
NESTED = 'root ::= "a" root? "b"'


class Reciter(CustomLM):
    """It is all but sure of its `script`."""

    def compute_logits(self, contexts):
        places = [min(len(context), len(self.script)) - 1 for context in contexts]
        return 40.0 * torch.eye(len(self.byte_vocab))[[self.script[i] for i in places]]

    def recite(self, grammar, text):
        self.script = [*self.tokenizer.encode(text, add_special_tokens=False), 0]
        return self.generate_sync([1], 60, grammar=grammar, seed=0)


@pytest.fixture(scope="module")
def reciter():
    tokenizer = make_tokenizer()
    tokenizer.add_tokens(["<think>", "</think>", "</answer>", "plain"])
    tokenizer.add_tokens(["[CALL]"], special_tokens=True)
    with Reciter(tokenizer, cache_size=0) as lm:
        yield lm


def random_composition(rng, depth):
    """A grammar, and which of `TEXTS` it holds."""
    if depth:
        (a, first), (b, second) = (random_composition(rng, rng.randrange(depth)) for _ in "ab")
        if rng.random() < 0.3:
            return a | b, first | second
        return a + b, {x + y for x in first for y in second} & set(TEXTS)
    kind = rng.random()
    if kind < 0.2:
        return Grammar.gbnf(NESTED), {"ab", "aabb"}
    if kind < 0.3:
        return Grammar.text(until="aa"), {t for t in TEXTS if 0 <= t.find("aa") == len(t) - 2}
    pattern = rng.choice(PATTERNS)
    return Grammar.regex(pattern), {text for text in TEXTS if re.fullmatch(pattern, text)}


def test_random_compositions(seeds=range(40)):
    for seed in seeds:
        grammar, due = random_composition(random.Random(seed), 3)
        assert set(filter(grammar.accepts, TEXTS)) == due, grammar


def test_a_composition_is_a_value():
    a, b = Grammar.regex("a"), Grammar.token("<b>")
    both = a + b + (a | Grammar.text())
    assert pickle.loads(pickle.dumps(both)) == both == a + (b + (a | Grammar.text())) != a + b
    assert repr(both) == "<Grammar regex('a') + token('<b>') + (regex('a') | text())>"
    with pytest.raises(TypeError, match="unsupported operand"):
        a + "b"


def test_each_part_has_its_own_verdict():
    unique = {"type": "array", "items": {"type": "number"}, "uniqueItems": True}
    number = Grammar.json({"type": "number", "not": {"multipleOf": 7}})
    both = Grammar.text(until=":") + Grammar.json(unique) + number + Grammar.choice([".", "0!"])
    inline = Grammar.lark('start: (%json {"uniqueItems": true} ";")+')
    for grammar, valid, invalid in [
        (both, ["[1,1]:[1,2]4.", ":[]4.5.", ":[]10!"], [":[1,1]4.", ":[]14.", ":[]70!"]),
        (inline, ["[1];[1];"], ["[1];[2,2];"]),
    ]:
        assert list(filter(grammar.accepts, valid + invalid)) == valid


def test_schemas_side_by_side_keep_their_own_spacing():
    pair = {"const": [1, 2]}
    either = Grammar.json(pair, separators=(" ,", ":")) | Grammar.json({"type": "array"})
    assert all(map(either.accepts, ["[1 ,2]", "[1 , 3]", "[1 ]"])) and not either.accepts("[1 ,]")


@pytest.mark.parametrize(
    ("make", "text"),
    [
        (lambda: Grammar.regex("[a-z]*</think>[0-9]"), "hm</think>4"),
        (lambda: Grammar.regex("(?s)(.*</think>|.*</answer>)+"), "a</answer></think>"),
        (lambda: Grammar.regex("</think>|</answer>"), "</answer>"),
        (lambda: Grammar.regex("(</?think>a)+"), "<think>a</think>a"),
        (lambda: Grammar.regex("(?i)(a)</think>\\1"), "A</think>a"),
        (lambda: Grammar.regex("(?:(?!</think>).)*</think>"), "a</think>"),
        (lambda: Grammar.lark('start: "[CALL]" /[0-9]/ start?'), "[CALL]4[CALL]5"),
        (lambda: Grammar.lark('start: t /[0-9]/\nt[suffix="</think>"]: /.*/'), "hm</think>4"),
        (lambda: Grammar.lark('start: <think> /.*?/ "\\n</think>\\n"'), "<think>\n</think>\n"),
        (
            lambda: Grammar.gbnf('root ::= <think> !</think>* </think> "[CALL]"'),
            "<think>a</think>[CALL]",
        ),
        (lambda: Grammar.text(until="</think>") + Grammar.regex(r"\s*4"), "a <b</think>\n4"),
        (lambda: Grammar.text() | Grammar.token("[CALL]") + Grammar.json({}), '[CALL]{"a": 1}'),
        (lambda: Grammar.token("plain") + Grammar.text(until="END"), "plain the END"),
    ],
)
def test_a_name_means_its_token(reciter, make, text):
    made = reciter.recite(make(), text)
    assert (made.token_ids, made.text, made.finish_reason) == (reciter.script, text, "stop")
    assert made.log_weight == pytest.approx(0, abs=1e-3) and make().accepts(text)


def test_in_a_choice_and_in_json_text_stays_text(reciter):
    think = reciter.tokenizer.convert_tokens_to_ids("</think>")
    for grammar in Grammar.choice(['"</think>"']), Grammar.json({"const": "</think>"}):
        text = '"</think>"</think>'
        made = reciter.recite(grammar + Grammar.regex("</think>"), text)
        assert made.text == text and made.token_ids.count(think) == 1


def test_a_name_is_plain_text_for_a_model_without_that_token(reciter):
    assert reciter.recite(Grammar.text(until="</other>"), "a</other>").token_ids == reciter.script


def test_no_negation_allows_a_special_token(reciter):
    grammar = Grammar.lark("start: TEXT\nTEXT: ~/(?s:.*)bad(?s:.*)/")
    made = reciter.recite(grammar, "a[CALL]")
    assert made.token_ids[0] == reciter.script[0] and reciter.script[1] not in made.token_ids


def test_a_token_that_cannot_be_had_is_refused(reciter):
    with pytest.raises(ValueError, match=r"no '</thinks>'; it has '</think>'"):
        reciter.recite(Grammar.token("</thinks>"), "")
    with pytest.raises(ValueError, match=r"Grammar.token\('</think>'\)"):
        reciter.recite(Grammar.regex("(?!b)\\w+</think>"), "")
    with pytest.raises(ValueError, match="by its id"):
        Grammar.lark("start: <[5]>").accepts("a")


def test_a_long_chain_is_not_compiled_at_each_step(monkeypatch):
    parts, compiled = [Grammar.regex(f"part {n};") for n in range(30)], []
    monkeypatch.setattr(language, "check_source", compiled.append)
    chain = sum(parts[1:], parts[0])
    assert len(compiled) == 7
    assert chain.accepts("".join(f"part {n};" for n in range(30))) and not chain.accepts("part 0;")
