"""Lark and GBNF grammars hold the texts that Python's lark parses, whatever the lexer would do."""

import itertools
import json
import random

import lark
import pytest

from genlm.backend import Grammar
from genlm.backend.llm._grammars import lexing

# Each terminal in Lark and in GBNF. Python's `re` gives the longest match of each.
TERMINALS = [(f'"{text}"',) * 2 for text in ["a", "b", "ab", "ba", "aab", ".", "a.", ".b"]]
TERMINALS += [
    ("/a+/", '"a"+'),
    ("/[ab]+/", "[ab]+"),
    ("/(ab)+/", '("ab")+'),
    ("/a{1,2}/", '"a"{1,2}'),
    (r"/a+(\.b+)?/", '("a"+ ("." "b"+)?)'),
    (r"/\.[^.]*\./", '("." [^.]* ".")'),
    ("/[a-z]+/", "[a-z]+"),
    ("/b[a-z]*/", '("b" [a-z]*)'),
]
WIDE = "/[a-z]+/", "/b[a-z]*/"


def random_grammar(rng):
    """The same grammar in Lark and in GBNF."""

    def item():
        pair = rng.choice(TERMINALS) if rng.random() < 0.7 else [rng.choice(["x", "y"])] * 2
        count = rng.choice(["", "", "", "", "?", "+"])
        return [f"({each}){count}" for each in pair]

    def body(count):
        options = [[item() for _ in range(rng.randint(1, 3))] for _ in range(count)]
        return [" | ".join(" ".join(p[i] for p in each) for each in options) for i in (0, 1)]

    start, x, y = body(1), body(2), body(3)
    return (
        f"start: {start[0]}\nx: {x[0]}\ny: {y[0]}",
        f"root ::= {start[1]}\nx ::= {x[1]}\ny ::= {y[1]}",
    )


def texts(alphabet, longest):
    return ["".join(t) for n in range(longest + 1) for t in itertools.product(alphabet, repeat=n)]


def parsed(source, lexer, candidates):
    parser = lark.Lark(source, lexer=lexer, ambiguity="forest")

    def parses(text):
        try:
            parser.parse(text)
        except lark.UnexpectedInput:
            return False
        return True

    return set(filter(parses, candidates))


def accepted(make, source, candidates):
    try:
        grammar = make(source)
    except ValueError as error:
        assert "no text matches" in str(error)
        return set()
    return set(filter(grammar.accepts, candidates))


@pytest.mark.parametrize("careful_rounds", [8, 0])
def test_random_grammars(careful_rounds, monkeypatch, seeds=range(15)):
    monkeypatch.setattr(lexing, "_CAREFUL_ROUNDS", careful_rounds)
    candidates, total = texts("ab.", 4) + random.Random(0).sample(texts("ab.", 7), 60), 0
    for seed in seeds:
        source, gbnf = random_grammar(random.Random(f"{seed} {careful_rounds}"))
        every = parsed(source, "dynamic_complete", candidates)
        assert accepted(Grammar.gbnf, gbnf, candidates) == every, gbnf
        has_wide = any(each in source for each in WIDE)
        least = parsed(source, "dynamic", every) if has_wide else every
        assert least <= accepted(Grammar.lark, source, candidates) <= every, source
        total += len(every)
    assert total > 3 * len(seeds)


def test_random_grammars_that_ignore_spaces(seeds=range(12)):
    candidates, total = texts("ab. ", 4), 0
    for seed in seeds:
        rng = random.Random(seed)
        source = random_grammar(rng)[0].replace('"ba"', '" a"').replace('"aab"', '"a b"')
        source += rng.choice(['\n%ignore " "', "\n%ignore / +/"])
        every = parsed(source, "dynamic_complete", candidates)
        least = parsed(source, "dynamic", every)
        assert least <= accepted(Grammar.lark, source, candidates) <= every, source
        total += len(least)
    assert total > 3 * len(seeds)
