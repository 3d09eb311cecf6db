"""`Grammar.text(max_tokens=...)` allows just the token sequences that keep to the budgets."""

import functools
import itertools
import json
import os
import pickle
import random
import re

import pytest
import torch

from genlm.backend import Grammar
from genlm.backend.llm import CustomLM
from genlm.backend.llm._grammars.budgets.cursor import BudgetCursor
from genlm.backend.llm._grammars.cursor import Cursor
from genlm.backend.llm._grammars.matcher import Matcher, MatcherError
from genlm.backend.llm._grammars.named_tokens import NamedTokens
from genlm.backend.llm._grammars.vocabulary import TokenizerFacts, index_vocabulary

from ..support import make_tokenizer
from ..support.matchers import ids_in, source_of

# The oracle writes the special token as "\0".
THINK = b"</t>"
SINGLES = [bytes([byte]) for byte in sorted(set("ab: 1</t>é日".encode()))]
LONGER = [t.encode() for t in ["aa", "ab", "ba", "aab", "bab", ": a", " b", "1a", "é", "日", "b日"]]
VOCAB = [THINK, *SINGLES, *LONGER, b"a\xe6", b"\x97\xa5", b"\xa5a", b"\xa9\xe6", b"</", b"t>"]
INDEX = index_vocabulary(VOCAB, TokenizerFacts([0], len(VOCAB), None))
TOKENS = NamedTokens({"</t>": 0}, ["</t>"])
UNTILS = [None, None, "b", "aa", "aba", "aab", "日", "a日", "</t>", "</t>", "a</t>b"]
PATTERNS = {  # with some of their texts
    "a: ": ["a: "],
    " *": ["", " ", "   "],
    "1+(ab1)?": ["1", "11", "1ab1"],
    "a|abbb1": ["a", "abbb1"],
    "[ab]{2}": ["aa", "ba"],
    "日|é": ["日", "é"],
    "a*b": ["b", "aab"],
    "</t>": ["\0"],
}


def random_tree(rng, depth):
    if depth and rng.random() < 0.8:
        return rng.choice("++|"), random_tree(rng, depth - 1), random_tree(rng, depth - 1)
    if rng.random() < 0.5:
        return "regex", rng.choice(list(PATTERNS))
    return "text", rng.choice(UNTILS), rng.choice([0, 1, 1, 2, 2, 3, 5, None])


def grammar_of(tree):
    kind, *arguments = tree
    if kind in "+|":
        first, second = map(grammar_of, arguments)
        return first + second if kind == "+" else first | second
    return getattr(Grammar, kind)(*arguments)


def text_of(rng, tree):
    """A text of the grammar or close to one, with no regard for budgets."""
    kind, *arguments = tree
    if kind in "+|":
        return "".join(
            text_of(rng, t) for t in (arguments if kind == "+" else [rng.choice(arguments)])
        )
    if kind == "regex":
        return rng.choice(PATTERNS[arguments[0]])
    body = rng.choices([*"aaabb 1é日", "</t>"], k=rng.randrange(5))
    return "".join(body) + (arguments[0] or "").replace("</t>", "\0")


def is_valid(tree, ids):
    """Whether the text has a parse in which no free text touches too many tokens."""
    pieces = [VOCAB[i] if i else b"\0" for i in ids]
    owners = [number for number, piece in enumerate(pieces) for _ in piece]
    data = b"".join(pieces)

    @functools.cache
    def holds(tree, start, end):
        kind, *arguments = tree
        if kind == "|":
            return any(holds(each, start, end) for each in arguments)
        if kind == "+":
            first, second = arguments
            return any(
                holds(first, start, i) and holds(second, i, end) for i in range(start, end + 1)
            )
        if "\ufffd" in (text := data[start:end].decode(errors="replace")):
            return False
        if kind == "regex":
            return bool(re.fullmatch(arguments[0].replace("</t>", "\0"), text))
        until, budget = arguments
        ending = (until or "").replace("</t>", "\0")
        body = text.removesuffix(ending)
        if body + ending != text or "\0" in body or (until and until in text[:-1]):
            return False
        return budget is None or len(set(owners[start : start + len(body.encode())])) <= budget

    return holds(tree, 0, len(data))


def random_spelling(rng, text):
    data, ids = text.encode(), []
    while data:
        fitting = [i for i, token in enumerate(VOCAB) if i and data.startswith(token)] or [0]
        ids.append(max(rng.choices(fitting, k=2), key=lambda i: len(VOCAB[i])))
        data = data[len(VOCAB[ids[-1]]) if ids[-1] else 1 :]
    return ids


def test_random_grammars_against_a_search_for_a_parse():
    rng, verdicts = random.Random(int(os.environ.get("S", 0))), []
    for _ in range(int(os.environ.get("N", 60))):
        tree = "+", random_tree(rng, 1), random_tree(rng, 1)
        start = Matcher(INDEX, grammar_of(tree)._source_for(TOKENS))
        for _ in range(25):
            ids, at, is_allowed = random_spelling(rng, text_of(rng, tree)), start.copy(), True
            for token in ids:
                is_allowed = is_allowed and token in ids_in(at.mask(), INDEX) and at.take(token)
            verdicts.append(is_valid(tree, ids))
            assert (is_allowed and at.is_complete) == verdicts[-1], (tree, [VOCAB[i] for i in ids])
        for _ in range(4):
            ids, at = [], start.copy()
            for _ in range(10):
                allowed, where = ids_in(at.mask(), INDEX), (tree, [VOCAB[i] for i in ids])
                assert allowed == {i for i in range(len(VOCAB)) if at.copy().take(i)}, where
                assert at.is_complete == is_valid(tree, ids), where
                assert allowed or at.is_complete, where
                assert at.forced in (None, *allowed) and not (at.must_end and allowed), where
                if not allowed:
                    break
                ids.append(rng.choice(sorted(allowed)))
                assert at.take(ids[-1])
    print(sum(verdicts) / len(verdicts))
    assert 0.2 < sum(verdicts) / len(verdicts) < 0.8
