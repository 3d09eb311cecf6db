"""The watch that tells when contexts are computed again because they were evicted."""

import pytest

from genlm.backend.llm._schedule.jobs import Job, Piece
from genlm.backend.llm._schedule.work import ShortageWatch
from genlm.backend.llm._tokens import Tokens


@pytest.mark.parametrize("length", [100, 127, 128, 129, 700])
@pytest.mark.parametrize(
    ("added", "adapter_id", "evicted", "is_short"),
    [(1, 0, 9, True), (140, 0, 9, True), (514, 0, 9, False), (1, 1, 9, False), (1, 0, 5, False)],
)
def test_it_knows_a_context_by_an_earlier_one(length, added, adapter_id, evicted, is_short):
    watch, earlier = ShortageWatch(), [[n] * length for n in range(4)]
    watch.note_finished([(0, Tokens.from_ids(ids)) for ids in earlier], evicted=5)
    total = length + added
    jobs = [Job(Tokens.from_ids(ids + [9] * added), adapter_id, total - 1, []) for ids in earlier]
    assert watch.note_step([Piece(job, 0, total) for job in jobs], evicted, evicted) == is_short
