"""A matcher keeps within llguidance's limits, and within memory, on valid grammars."""

import llguidance

from genlm.backend.llm._grammars import cursor, matcher
from genlm.backend.llm._grammars.matcher import Matcher
from genlm.backend.llm._grammars.vocabulary import Index, TokenizerFacts

from ..support.matchers import ids_in, source_of

SPECIAL = 256
INDEX = Index([*(bytes([i]) for i in range(256)), b"<s>"], TokenizerFacts([SPECIAL], 257, None))


def test_a_replay_needs_no_more_fuel_than_the_generation_did(monkeypatch):
    limits = llguidance.LLParserLimits(initial_lexer_fuel=3000, step_lexer_fuel=3000)
    monkeypatch.setattr(matcher, "_LIMITS", limits)
    at = Matcher(INDEX, source_of("start: /[ab]{5000}/"))  # each byte makes a new state
    assert all(map(at.take, b"ab" * 2500)) and at.is_complete


def test_thousands_of_optional_keys():
    rules = [f'r{i}: "k{i}:" /[0-9]/ r{i + 1} | r{i + 1}' for i in range(1500)]
    at = Matcher(INDEX, source_of("\n".join(['start: "{" r0', *rules, 'r1500: "}"'])))
    for byte in b"{k7:1k1499:2}":
        assert byte in ids_in(at.mask(), INDEX) and at.take(byte)
    assert at.is_complete


def test_a_negation_allows_no_special_token():
    at = Matcher(INDEX, source_of("start: T\nT: ~/(?s:.*)bad(?s:.*)/"))
    allowed = ids_in(at.mask(), INDEX)
    assert ord("a") in allowed and SPECIAL not in allowed and not at.take(SPECIAL)


def test_few_matchers_hold_a_copy_of_a_large_source(monkeypatch):
    words = [f"{i:04d}-{i * 7:05d}" for i in range(3000)]
    source = source_of(f'start: /{"|".join(words)}/ <[{SPECIAL}]> "."')
    monkeypatch.setattr(cursor, "_ROOM", 5 * len(source))
    start = Matcher(INDEX, source)
    texts = {start.copy(): [*word.encode(), SPECIAL, ord(".")] for word in words[::150]}
    for position in range(12):
        for at, tokens in texts.items():
            token = tokens[position]
            assert token in ids_in(at.mask(), INDEX) and at.take(token)
            assert position < 3 or [at.forced] == (tokens[position + 1 : position + 2] or [None])
        assert sum(at._cursor.held is not None for at in texts) <= 5
    assert all(at.is_complete for at in texts)
