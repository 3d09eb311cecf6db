"""Which of several data-parallel engines gets a job."""

import pytest

from genlm.backend.llm._reduce.ops import ROW
from genlm.backend.llm.vllm._caller import routing
from genlm.backend.llm.vllm._caller.routing import Router

from ..support.batches import batch_of


@pytest.mark.parametrize("length", [50, 126, 127, 128, 5000])
def test_one_prompts_descendants_spread_out_and_then_stay(length, monkeypatch):
    monkeypatch.setattr(routing, "_REMEMBERED", 40)
    router = Router(4)

    def engines_of(contexts):
        shares = router.assign([batch_of(contexts, ROW)])
        engines = {i: engine for engine, (share,) in shares.items() for i in share.ids}
        assert engines == {i: router.engine_of(i) for i in range(len(contexts))}
        router.release(engines)
        return [engines[i] for i in range(len(contexts))]

    prompt = list(range(length))
    engines_of([prompt])
    homes = engines_of([[*prompt, n] for n in range(32)])
    assert all(7 <= homes.count(engine) <= 11 for engine in range(4))
    assert engines_of([[*prompt, n, 7] for n in range(32)]) == homes
    assert engines_of([[*prompt, n, 7, 8] for n in range(32)]) == homes
    assert engines_of([[*prompt, n, 7, 8, *[9] * 20] for n in range(32)]) == homes
    if length > 1000:  # a leap into a new prefix
        assert engines_of([[*prompt, n, 7, 8, *[9] * 300] for n in range(32)]) == homes
