"""Real engines of two workers, and of two data-parallel engines."""

import pytest

from genlm.backend.llm._schedule.engine import SPARE_PLACES, max_rows
from genlm.backend.llm.vllm._shared_rows import SharedRows

from ..support import WIDTH, assert_rows, counted, tokens
from ..support.ahead import run_overlapped_traffic
from ..support.engines import (
    alive,
    assert_answered_or_dead,
    engine_processes,
    once_the_engine_is_busy,
    shared_files,
    sockets_of,
    start,
)
from ..support.internals import audit, engine_of, on_workers
from ..support.sockets import listening_addresses


@pytest.fixture(autouse=True)
def two_numa_nodes(monkeypatch):
    monkeypatch.setenv("VLLM_CPU_SIM_MULTI_NUMA", "1")


@pytest.mark.slow
async def test_tensor_parallel_and_a_workers_death(tiny_model, tiny_oracle, rng, monkeypatch):
    """Here shared memory has room for the rows in flight, but not for the row cache's too."""
    create = SharedRows.create
    room = max_rows(WIDTH) + SPARE_PLACES
    monkeypatch.setattr(SharedRows, "create", lambda n, w: create(n, w) if n <= room else None)
    opts = {
        "tensor_parallel_size": 2,
        "worker_cls": "tests.plugins.workers.MapsABuffer",
        "worker_extension_cls": "tests.plugins.workers.Inspector",
    }
    with start(tiny_model, opts) as lm:
        engine, processes = engine_of(lm), engine_processes(lm)
        assert lm.token_exact_kv
        assert engine.on_workers("publishes") == [True, False]
        await run_overlapped_traffic(lm, {None: tiny_oracle}, rng, rounds=5, size=10)
        audit(lm)
        assert len(engine.shared.rows) == room
        assert engine.shared.rows.any()
        files = [file for file in shared_files(processes) if "cpushm" in file.name]
        planted = [file for file in files if "planted" in file.name]
        assert len(planted) == 2
        assert engine.on_workers("has_shared_collectives") == [files != planted] * 2

        calls = [lm.next_token_logprobs(tokens(rng, 300)) for _ in range(3000)]
        calls = await once_the_engine_is_busy(lm, calls)
        [process for process in processes if process.parent() in processes][-1].kill()  # a worker
        await assert_answered_or_dead(calls)
    assert not alive(processes)
    assert not any(file.exists() for file in files)


@pytest.mark.slow
async def test_data_parallel_workers_that_cannot_see_our_memory(
    tiny_model, tiny_oracle, rng, monkeypatch
):
    create = SharedRows.create

    def create_elsewhere(*size):
        """To the workers this looks as it would from another host."""
        rows = create(*size)
        rows.unlink()
        rows.unlink = lambda: None
        return rows

    monkeypatch.setattr(SharedRows, "create", create_elsewhere)
    with listening_addresses() as addresses:
        lm = start(tiny_model, {"data_parallel_size": 2})
    with lm:
        assert addresses == {"127.0.0.1"}
        processes, sockets = engine_processes(lm), sockets_of(lm)
        assert len(on_workers(lm, "check_health")) == 2
        contexts = [[n, *tokens(rng, 40)] for n in range(8)]
        await lm.batch_next_token_logprobs(contexts)
        for _ in range(4):
            contexts = [context + tokens(rng, 1) for context in contexts]
            rng.shuffle(contexts)
            with counted(lm) as used:
                assert_rows(await lm.batch_next_token_logprobs(contexts), contexts, tiny_oracle)
            assert (used.forward_steps, used.tokens_computed) == (2, 8)  # one step on each
        await run_overlapped_traffic(lm, {None: tiny_oracle}, rng, rounds=5, size=10)
        audit(lm)
        assert not engine_of(lm).shared.rows.any()
        assert not engine_of(lm).launch.llm.engine_core.reqs_in_flight
    assert {socket.closed for socket in sockets} == {True}
    assert len(processes) >= 4
    assert not alive(processes)
