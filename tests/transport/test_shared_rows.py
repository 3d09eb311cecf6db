"""The row cache keeps its rows in slots that the engine will write to again."""

import itertools

import torch
from hypothesis import given
from hypothesis import strategies as st

from genlm.backend.llm._schedule.row_cache import RowCache
from genlm.backend.llm.vllm._shared_rows import SharedRows

from ..support import assert_rows, counted, tokens
from ..support.backends import on_vllm
from ..support.internals import audit, engine_of

IN_FLIGHT = 4


def slots(count):
    shared = SharedRows.create(count, 1)
    shared.unlink()
    return shared


@given(
    st.integers(0, 9),
    st.lists(st.tuples(st.integers(0, IN_FLIGHT), st.integers(0, 5)), min_size=5),
)
def test_a_cached_row_never_changes_and_leaves_room_for_those_in_flight(capacity, steps):
    shared, cache, keys = slots(IN_FLIGHT + capacity), RowCache(capacity), itertools.count()
    for size, favourite in steps:
        taken = shared.take(size)
        assert len(taken) == shared.taken == size
        for slot, key in zip(taken, keys, strict=False):
            shared.rows[slot] = key
            cache.put(zip([key], shared.lend([slot]), strict=True))
        cache.get([favourite])
        assert all(row[0] == key for key, row in cache._rows.items())
    cache.clear()
    assert len(shared.take(IN_FLIGHT + capacity)) == IN_FLIGHT + capacity


def test_scattered_slots_do_when_there_is_no_run_and_too_few_when_there_are_no_more():
    shared = slots(3)
    shared.take(3)
    shared.release([0, 2])
    assert shared.take(3) == [0, 2]


@on_vllm
async def test_a_popular_row_outlives_many_others(lm, tiny_oracle, rng):
    popular = tokens(rng, 9)
    first = await lm.next_token_logprobs(popular)
    for _ in range(len(engine_of(lm).shared.rows) // 200 + 3):
        sequence = tokens(rng, 210)
        prefixes = [sequence[:n] for n in range(10, 210)]
        await lm.batch_next_token_logprobs(prefixes)
        with counted(lm) as used:
            assert torch.equal(await lm.next_token_logprobs(popular), first)
            assert_rows(await lm.batch_next_token_logprobs(prefixes[:2]), prefixes[:2], tiny_oracle)
        assert used.forward_steps == 0
    audit(lm)
