"""`Grammar.text(max_tokens=...)` allows just the token sequences that keep to the budgets."""

import functools
import itertools
import json
import pickle
import random
import re

import pytest
import torch

from genlm.backend import Grammar
from genlm.backend.llm import CustomLM
from genlm.backend.llm._grammars.cursor import Cursor
from genlm.backend.llm._grammars.matcher import Matcher, MatcherError
from genlm.backend.llm._grammars.named_tokens import NamedTokens
from genlm.backend.llm._grammars.vocabulary import Index, TokenizerFacts

from ..support import make_tokenizer
from ..support.matchers import ids_in, source_of

# The oracle writes the special token as "\0".
THINK = b"</t>"
SINGLES = [bytes([byte]) for byte in sorted(set("ab: 1</t>é日".encode()))]
LONGER = [t.encode() for t in ["aa", "ab", "ba", "aab", "bab", ": a", " b", "1a", "é", "日", "b日"]]
VOCAB = [THINK, *SINGLES, *LONGER, b"a\xe6", b"\x97\xa5", b"\xa5a", b"\xa9\xe6", b"</", b"t>"]
INDEX = Index(VOCAB, TokenizerFacts([0], len(VOCAB), None))
TOKENS = NamedTokens({"</t>": 0}, ["</t>"])
UNTILS = [None, None, "b", "aa", "aba", "aab", "日", "a日", "</t>", "</t>", "a</t>b"]
CLOSED = {"required": ["a"], "additionalProperties": False}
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
    rng, verdicts = random.Random(0), []
    for _ in range(40):
        tree = "+", random_tree(rng, 1), random_tree(rng, 1)
        start = Matcher(INDEX, grammar_of(tree)._source_for(TOKENS))
        for _ in range(25):
            ids, at, is_allowed = random_spelling(rng, text_of(rng, tree)), start.copy(), True
            for token in ids:
                is_allowed = is_allowed and token in ids_in(at.mask(), INDEX) and at.take(token)
            verdicts.append(is_valid(tree, ids))
            assert (is_allowed and at.is_complete) == verdicts[-1], (tree, [VOCAB[i] for i in ids])
        for _ in range(2):
            ids, at = [], start.copy()
            for _ in range(10):
                allowed, where = ids_in(at.mask(), INDEX), (tree, [VOCAB[i] for i in ids])
                assert all(at.copy().take(i) for i in allowed), where
                assert at.is_complete == is_valid(tree, ids), where
                assert allowed or at.is_complete, where
                assert at.forced in (None, *allowed) and not (at.must_end and allowed), where
                if not allowed:
                    break
                ids.append(rng.choice(sorted(allowed)))
                assert at.take(ids[-1])
    assert 0.2 < sum(verdicts) / len(verdicts) < 0.8


class Random(CustomLM):
    """Its logits depend on the whole context, and it seldom ends a text on its own."""

    def compute_logits(self, contexts):
        seeds = [torch.Generator().manual_seed(hash(tuple(each)) % 2**32) for each in contexts]
        return torch.stack([torch.randn(len(self.byte_vocab), generator=each) for each in seeds])


@pytest.fixture(scope="module")
def thinker():
    tokenizer = make_tokenizer()
    tokenizer.add_tokens(["</think>"])
    with Random(tokenizer) as lm:
        yield lm


@pytest.mark.parametrize("until", ["</think>", "\n</think>\n", "the end", "。", None])
def test_a_model_that_would_go_on_is_cut_short_also_in_pieces(thinker, until):
    answer = Grammar.json({"type": "object", "properties": {"a": {"enum": [1, 2]}}} | CLOSED)
    grammar = Grammar.text(until, max_tokens=12) + Grammar.regex(r"\s{0,2}") + answer
    prompts, settings = [[i] for i in range(1, 9)], {"grammar": grammar, "seed": 0}
    whole = thinker.batch_generate_sync(prompts, 200, **settings)
    counts = []
    for made in whole:
        pieces = [bytes(thinker.byte_vocab[i]) for i in made.token_ids[:-1]]
        text = b"".join(pieces).decode()  # no character is cut
        assert made.finish_reason == "stop" and json.loads(text[text.rindex("{") :])["a"] in (1, 2)
        free = text.partition(until)[0] if until else text.rpartition("{")[0].rstrip()
        starts = itertools.accumulate(map(len, pieces), initial=0)
        counts.append(sum(start < len(free.encode()) for start in starts))
        assert (b"</think>" in pieces) == ("think" in (until or ""))
    assert max(counts) == 12

    so_far, weights = [[] for _ in prompts], torch.zeros(len(prompts))
    for size in 5, 6, 1, 1, 187:
        thinker.clear_cache()
        pieces = thinker.batch_generate_sync(prompts, size, so_far=so_far, **settings)
        so_far = [ids + piece.token_ids for ids, piece in zip(so_far, pieces, strict=True)]
        weights += torch.tensor([piece.log_weight for piece in pieces])
    assert so_far == [made.token_ids for made in whole]
    assert weights.tolist() == pytest.approx([made.log_weight for made in whole], abs=1e-2)


def test_so_far_past_the_budget_is_refused(thinker):
    grammar, (x,) = Grammar.text("!", max_tokens=3), thinker.tokenizer.encode("x")
    assert thinker.generate_sync([1], 9, grammar=grammar, so_far=[x] * 3).text == "xxx!"
    with pytest.raises(ValueError, match="rejects so_far: token 3"):
        thinker.generate_sync([1], 9, grammar=grammar, so_far=[x] * 4)


def test_a_last_token_may_finish_a_character_with_two_bytes():
    first, rest = VOCAB.index(b"\xe6"), VOCAB.index(b"\x97\xa5")
    at = Matcher(INDEX, Grammar.text(max_tokens=2)._source_for(TOKENS))
    assert at.take(first) and ids_in(at.mask(), INDEX) == {rest}
    at = Matcher(INDEX, Grammar.text(max_tokens=1)._source_for(TOKENS))
    assert first not in ids_in(at.mask(), INDEX)


def test_thinking_makes_no_masks_and_then_costs_nothing(monkeypatch):
    grammar = Grammar.text("</t>", max_tokens=500) + Grammar.regex("[ab]+")
    at, made, mask = Matcher(INDEX, grammar._source_for(TOKENS)), [], Cursor.mask
    monkeypatch.setattr(Cursor, "mask", lambda self: made.append(1) or mask(self))
    for _ in range(500):
        assert at.forced is None and at.mask() and at.take(VOCAB.index(b"ab"))
    assert len(made) == 1 and at.forced == 0
    assert at.take(0) and type(at._cursor) is Cursor


def test_a_token_may_follow_text_that_has_ended():
    """llguidance panics if it is asked what is forced there."""
    grammar = Grammar.text("b") + Grammar.regex("1:></t>a")
    at, forced = Matcher(INDEX, grammar._source_for(TOKENS)), []
    assert at.forced is None and at.take(VOCAB.index(b"ab"))
    while at.forced is not None:
        forced.append(VOCAB[at.forced])
        assert at.take(at.forced)
    assert forced == [b"1", b":", b">", THINK]


def test_a_budget_is_part_of_the_value_and_accepts_ignores_it():
    grammar = Grammar.text("!", max_tokens=1)
    assert pickle.loads(pickle.dumps(grammar)) == grammar != Grammar.text("!", max_tokens=2)
    assert grammar.accepts("a long text!") and not grammar.accepts("a! b!")


def test_what_is_refused():
    for budget, error in (-1, ValueError), (1.5, TypeError), (True, TypeError), ("1", TypeError):
        with pytest.raises(error, match="max_tokens"):
            Grammar.text(max_tokens=budget)
    grammar = Grammar.text("b", max_tokens=1)
    with pytest.raises(ValueError, match="as ranges"):
        Grammar.lark("start: <[^1]>") + grammar
    for _ in range(6):
        grammar += grammar
    at = Matcher(INDEX, grammar._source_for(TOKENS))
    assert all(at.take(VOCAB.index(b"ab")) for _ in range(64)) and at.must_end
    with pytest.raises(ValueError, match="at most 64"):
        (grammar + Grammar.text(max_tokens=1))._source_for(TOKENS)


@pytest.mark.parametrize("change", [{"after": {1: ""}}, {"max_tokens": -1}, {"until": ""}])
def test_a_source_with_a_malformed_budget_is_refused(change):
    budget = {"max_tokens": 1, "until": "YQ==", "is_closed": True, "head": "", "after": {0: ""}}
    lark = "// budgets [%s]\nstart: <|budget:1|>"
    assert Matcher(INDEX, source_of(lark % json.dumps(budget))).mask()
    with pytest.raises(MatcherError, match="malformed"):
        Matcher(INDEX, source_of(lark % json.dumps(budget | change)))


@pytest.mark.parametrize(("between", "in_lark"), [(" *", '" "*'), (": ", '": "')])
def test_free_text_before_a_rule_is_matched_as_if_it_had_a_budget(between, in_lark):
    rule = 'item: "1" item "b" | "1"'
    fast = Grammar.text() + Grammar.regex(between) + Grammar.lark(f"start: item\n{rule}")
    plain = Grammar.lark(f"start: /(?s:.)/* {in_lark} item\n{rule}")
    sources = [each._source_for(TOKENS) for each in (fast, plain)]
    assert [b"// budgets" in source for source in sources] == [True, False]
    rng, favourites = random.Random(0), [VOCAB.index(t) for t in (b"1", b"b", b"1a", b":", b" ")]
    one, other = (Matcher(INDEX, source) for source in sources)
    ends = 0
    for _ in range(300):
        allowed = ids_in(one.mask(), INDEX)
        assert (allowed, one.is_complete) == (ids_in(other.mask(), INDEX), other.is_complete)
        ends += one.is_complete
        token = rng.choice([t for t in [*allowed, *favourites * 20] if t in allowed])
        assert one.take(token) and other.take(token)
    assert ends
