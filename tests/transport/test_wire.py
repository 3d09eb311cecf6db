"""What crosses the wire for a context, and that the engine gets the same context back."""

import random

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from genlm.backend.llm._reduce.ops import ROW
from genlm.backend.llm._schedule.jobs import Query, make_job
from genlm.backend.llm._wire.prefixes import PrefixLedger, PrefixStore
from genlm.backend.llm.vllm._messages import Message, decode_message, encode

from ..support.prefixes import forgetting_after, prefixes_of, tokens_of


class Wire:
    def __init__(self):
        self.ledger, self.store = PrefixLedger(), PrefixStore()

    def send(self, contexts):
        """Returns the size of the message."""
        jobs = [make_job(i, Query(tokens_of(ids), None, ROW)) for i, ids in enumerate(contexts)]
        payload = encode(Message(jobs, self.ledger.take_prefixes(jobs)))
        message = decode_message(payload)
        self.store.restore_prefixes(message.jobs, message.prefixes)
        assert [job.tokens for job in message.jobs] == list(map(tokens_of, contexts))
        return len(payload)


@given(st.integers(0, 2**32), st.integers(0, 12))
def test_contexts_arrive_whole_however_soon_prefixes_are_forgotten(seed, lookups):
    rng, wire, known = random.Random(seed), Wire(), [[1]]
    with prefixes_of(2), forgetting_after(lookups):
        for _ in range(30):
            wave = [
                rng.choice(known[-9:]) + [rng.randrange(2)] * rng.randrange(4) for _ in range(5)
            ]
            wire.send(wave)
            known += wave
            assert len(wire.store._prefixes) <= 2 * (lookups + 2) + 1


def test_the_bytes_of_a_step_do_not_grow_with_length():
    def bytes_per_step(length):
        """Over more steps than a prefix lasts."""
        wire, ids = Wire(), np.random.default_rng(0).integers(50_000, size=(8, length + 140))
        wire.send(ids[:, :length])
        return max(wire.send(ids[:, : length + step]) for step in range(1, 140))

    assert bytes_per_step(300) == bytes_per_step(300 + 200 * 128) < 8 * 600
