"""The row cache reads its rows from slots that the engine will write to again."""

import functools
import itertools

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from genlm.backend.llm._front.row_cache import RowCache
from genlm.backend.llm._remote.slots import Slots

from ..support import assert_rows, counted, tokens
from .helpers import assert_idle_and_whole

IN_FLIGHT = 4


class Transport:
    """Each row holds its own key."""

    def __init__(self, capacity, spare):
        self.cache, self.slots = RowCache(capacity, 1), Slots(IN_FLIGHT, spare)
        self.rows = np.zeros((IN_FLIGHT + spare, 1), dtype=np.float32)
        self.keys = itertools.count()

    def wave(self, size):
        taken, keys = list(self.slots.take(size)), [next(self.keys) for _ in range(size)]
        assert taken == list(range(taken[0], taken[0] + size)) if size else not taken
        self.slots.recall_old()
        self.rows[taken, 0] = keys
        self.slots.lend(taken, functools.partial(self.cache.copy_borrowed, keys))
        for key, slot in zip(keys, taken, strict=True):
            self.cache.put(key, self.rows[slot])


@given(
    st.integers(0, 9),
    st.integers(0, 9),
    st.lists(st.tuples(st.integers(0, IN_FLIGHT), st.integers(0, 5)), min_size=5),
)
def test_a_cached_row_never_changes(capacity, spare, waves):
    transport = Transport(capacity, spare)
    for size, favourite in waves:
        transport.wave(size)
        transport.cache.get(favourite)
        assert all(row[0] == key for key, row in transport.cache._rows.items())
        assert transport.slots.free.count(0) == transport.slots.lent


def test_rows_that_nobody_asks_for_again_are_never_copied():
    transport = Transport(10, 10)
    for size in [2, 1, 2] * 20 + [3, 1, 2] * 20:
        transport.wave(size)
        assert all(row.base is transport.rows for row in transport.cache._rows.values())


def test_scattered_slots_do_when_orders_in_flight_leave_no_run():
    slots = Slots(3, 0)
    first, _, last = (list(slots.take(1)) for _ in range(3))
    slots.lend(first + last, lambda: None)
    assert slots.take(2) == [0, 2]


async def test_a_popular_row_outlives_its_slot(shared, tiny_oracle, rng):
    lm, popular = shared("vllm"), tokens(rng, 9)
    first = await lm.next_token_logprobs(popular)
    for _ in range(len(lm._engine.slots.free) // 200 + 3):
        sequence = tokens(rng, 210)
        prefixes = [sequence[:n] for n in range(10, 210)]
        await lm.batch_next_token_logprobs(prefixes)
        with counted(lm) as used:
            assert torch.equal(await lm.next_token_logprobs(popular), first)
            assert_rows(await lm.batch_next_token_logprobs(prefixes[:2]), prefixes[:2], tiny_oracle)
        assert used.forward_steps == 0
    assert_idle_and_whole(lm)
