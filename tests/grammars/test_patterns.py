"""A pattern means what it does in Python's `re`."""

import itertools
import random
import re

import pytest

from genlm.backend import Grammar
from genlm.backend.llm._grammars import patterns
from genlm.backend.llm._grammars.automata import Automata
from genlm.backend.llm._grammars.patterns import Pattern

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")

ATOMS = ["a", "b", "ab", "B", "é", ".", "[ab]", "[^a]", r"\w", r"\W", r"\s", r"\n", "[[:a:]]", "a{"]
TESTS = ["^", "$", r"\A", r"\Z", r"\b", r"\B", "(?<=a)", "(?<!b)", "(?#note)"]
GROUPS = ["({})", "(?:{})", "(?i:{})", "(?s:{})", "(?m:{})", "(?a:{})", "(?={})", "(?!{})"]
GROUPS += ["(?>{})", "(?:(?!{}).)*", r"({})\1"]
COUNTS = ["?", "*", "+", "{2}", "{,2}", "{2,}", "*?", "??", "{2}+", "?+"]
TEXTS = ["".join(each) for n in range(4) for each in itertools.product("abBé\n", repeat=n)]


def random_pattern(rng, depth=3):
    kinds = ["atom", "test", "row", "row", "row", "either", "repeat", "repeat", "group", "group"]
    kind = rng.choice(kinds) if depth else "atom"
    if kind in ("atom", "test"):
        return rng.choice(ATOMS if kind == "atom" else TESTS)
    a, b = (random_pattern(rng, depth - 1) for _ in range(2))
    repeat, group = f"(?:{a}){rng.choice(COUNTS)}", rng.choice(GROUPS).format(a)
    return {"row": a + b, "either": f"(?:{a}|{b})", "repeat": repeat, "group": group}[kind]


def random_patterns(seeds):
    for seed in seeds:
        text = random_pattern(random.Random(seed))
        try:
            yield text, re.compile(text)
        except re.error:
            continue


def test_random_patterns_as_masks_and_as_judges(seeds=range(250)):
    exact = 0
    for text, due in random_patterns(seeds):
        pattern, automata = Pattern(text), Automata()
        for (texts, is_exact), judge, oracle in [
            (pattern.whole_texts(), pattern.fullmatch, due.fullmatch),
            (pattern.searched_texts(), pattern.search, due.search),
        ]:
            exact += is_exact
            for each in TEXTS:
                is_match, is_held = bool(oracle(each)), len(each) in automata.ends(texts, each)
                assert judge(each) == is_match, (text, each)
                assert is_held == is_match if is_exact else is_held >= is_match, (text, each)
    assert len(seeds) < exact < 2 * len(seeds)


def test_random_patterns_as_grammars(seeds=range(1000, 1030)):
    accepted = 0
    for text, due in random_patterns(seeds):
        matches = list(filter(due.fullmatch, TEXTS))
        try:
            grammar = Grammar.regex(text)
        except ValueError as error:
            assert "no text matches" in str(error) and not matches, text
            continue
        assert list(filter(grammar.accepts, TEXTS)) == matches, text
        accepted += len(matches)
    assert accepted > len(seeds)


@pytest.mark.parametrize("name", "dwsDWS")
def test_classes_hold_what_they_do_in_python(name):
    """Rust's own differ on a mark, a fraction, a separator, a tie, and recent additions."""
    for pattern in f"\\{name}", f"[^\\{name}]", f"(?a)\\{name}":
        for text in "a1_ é٣\u0301½\x1c\u203f\x85\U00011f50\U0001e4d0\ud7ff\U0010ffff":
            assert Grammar.regex(pattern).accepts(text) == bool(re.match(pattern, text))


@pytest.mark.parametrize(
    ("pattern", "texts"),
    [
        (r"\d{2}+", ["12", "1234"]),
        (r"\d\N{DEGREE SIGN}", ["5°", "5"]),
        (r'{"n": \d}', ['{"n": 1}', '"n": 1']),
        (r"[a&&b~~]", ["&", "a", "~", "c"]),
        (r"a{e<=1}", ["a{e<=1}", "b"]),
        (r"(?i)k[r-t]", ["\u212a\u017f", "KS", "kx"]),
        ("(?x) a [ ] b # note [", ["a b", "ab"]),
        (r"(?P<q>['\"]).*(?P=q)", ["'a'", "'a\""]),
        (r"(<)?a(?(1)>)", ["<a>", "a", "<a", "a>"]),
        (r"[\ud800-\udfff/]\x7f", ["/\x7f", "\ue000\x7f"]),
    ],
)
def test_pythons_own_syntax(pattern, texts):
    due = [bool(re.fullmatch(pattern, text)) for text in texts]
    assert list(map(Grammar.regex(pattern).accepts, texts)) == due and len(set(due)) == 2


@pytest.mark.parametrize(
    ("pattern", "valid", "invalid"),
    [
        (r"\p{Lu}\P{L}[\p{Greek}x]\pN", "É-λ½", "é-λ½"),
        (r"(?<q>[ab])\k<q>\z", "aa", "ab"),
        (r"\x{1F642}\u{e9}\cJ", "🙂é\n", "🙂éJ"),
        (r"^(?i)a$", "A", "b"),
        (r"[\w-.]+", "a-.", "a,"),
    ],
)
def test_what_other_dialects_add(pattern, valid, invalid):
    assert Grammar.regex(pattern).accepts(valid) and not Grammar.regex(pattern).accepts(invalid)


@pytest.mark.parametrize("pattern", [r"(?=.*\d)(?!0)\w{3}", r"^(a|b$)\Z", r"(?i)a(?!b)."])
def test_look_aheads_and_anchors_need_no_verdict(pattern):
    assert Pattern(pattern).whole_texts()[1]


def test_a_pattern_that_backtracks_is_given_up(monkeypatch):
    monkeypatch.setattr(patterns, "MATCH_SECONDS", 0.05)
    with pytest.raises(ValueError, match="backtracks less"):
        Grammar.regex(r"(a|aa|a{3})+\1b(?<!b)").accepts("a" * 80 + "b")
