"""Which of several data-parallel engines gets a job."""

import pytest

from genlm.backend.llm._reduce.ops import ROW
from genlm.backend.llm._schedule.jobs import Query, make_job
from genlm.backend.llm.vllm._caller import routing
from genlm.backend.llm.vllm._caller.routing import Router

from ..support.prefixes import tokens_of


@pytest.mark.parametrize("length", [50, 126, 127, 128, 5000])
def test_one_prompts_descendants_spread_out_and_then_stay(length, monkeypatch):
    monkeypatch.setattr(routing, "_REMEMBERED", 40)
    router = Router(4)

    def engines_of(contexts):
        jobs = [make_job(i, Query(tokens_of(ids), None, ROW)) for i, ids in enumerate(contexts)]
        shares = router.assign(jobs)
        for engine, share in shares.items():
            for job in share:
                assert router.engine_of(job.reads[0].id) == engine
                router.release(job.reads[0].id)
        return [next(e for e, share in shares.items() if job in share) for job in jobs]

    prompt = list(range(length))
    engines_of([prompt])
    homes = engines_of([[*prompt, n] for n in range(32)])
    assert all(7 <= homes.count(engine) <= 11 for engine in range(4))
    assert engines_of([[*prompt, n, 7] for n in range(32)]) == homes
    assert engines_of([[*prompt, n, 7, 8] for n in range(32)]) == homes
    assert engines_of([[*prompt, n, 7, 8, *[9] * 20] for n in range(32)]) == homes
    if length > 1000:  # a leap into a new prefix
        assert engines_of([[*prompt, n, 7, 8, *[9] * 300] for n in range(32)]) == homes
