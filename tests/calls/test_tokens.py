"""`Tokens` against plain lists, and the map that remembers prefixes."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from genlm.backend.llm import _recent as recent
from genlm.backend.llm._recent import Recent
from genlm.backend.llm._tokens import common_length, each_appended, last_tokens, pack

from ..support.prefixes import forgetting_after, prefixes_of, tokens_of

IDS = st.lists(st.sampled_from([0, 1, 256, 65536]), max_size=13)


@given(IDS, IDS, st.integers(0, 15), st.integers(0, 15), st.sampled_from([1, 3, 4]))
def test_tokens_behave_as_a_list_does(ids, more, start, end, unit):
    with prefixes_of(unit):
        tokens = tokens_of(ids)
        assert (tokens.packed(), tokens.length) == (pack(ids), len(ids))
        assert not ids or (
            last_tokens([tokens]) == ids[-1:] and 4 <= len(tokens.suffix) <= 4 * unit
        )
        assert tokens.slice(start, end) == pack(ids[start:end])
        assert {tokens.truncated(end)} == {tokens_of(ids[:end])}
        assert tokens.extended(pack(more)) == tokens_of(ids + more)
        assert [tokens.appended(end)] == each_appended([tokens], [end]) == [tokens_of([*ids, end])]


@pytest.mark.parametrize("length", [5, 128, 129, 5000])
def test_common_length(length):
    ids = list(range(length))
    assert common_length(pack(ids), pack([*ids, 7])) == length
    for at in (0, length // 2, length - 1):
        assert common_length(pack(ids), pack([*ids[:at], at + 65536, *ids[at + 1 :]])) == at


def test_what_is_in_use_stays_and_the_rest_is_forgotten_once():
    forgotten = []
    entries = Recent(forgotten.extend)
    entries.put("kept", -1, 1)
    with forgetting_after(10):
        for n in range(100):
            assert entries.get("kept") == -1
            entries.put(n, n, 1)
    assert forgotten == list(range(len(forgotten))) and len(forgotten) >= 78
    assert entries.get(0) is None and entries.get(99) == 99


def test_large_entries_are_forgotten_sooner(monkeypatch):
    monkeypatch.setattr(recent, "_BYTES", 1000)
    entries = Recent()
    for n in range(100):
        entries.put(n, n, 300)
    assert [n for n in range(93, -1, -1) if entries.get(n) is not None] == []
