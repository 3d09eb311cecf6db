"""Options, fallbacks, failed starts and deaths, on real engines."""

import os
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

from genlm.backend import AsyncVirtualLM
from genlm.backend.llm import EngineDeadError, EngineStartError, ReferenceVirtualLM

from ..support import TOLERANCE, assert_close, nan, tokens
from ..support.ahead import run_smc
from ..support.engines import (
    assert_answered_or_dead,
    engine_processes,
    once_the_engine_is_busy,
    sockets_of,
    start,
)
from ..support.internals import engine_of
from ..support.traffic import run_traffic


def traces():
    """What this process holds of any engine."""
    children = [c.pid for c in psutil.Process().children(True) if "VLLM" in c.name()]  # zombies too
    mapped = [m.path for m in psutil.Process().memory_maps() if "/shm/genlm-" in m.path]
    folders = Path(tempfile.gettempdir()).glob(f"genlm-{os.getpid()}-*")
    return {*children, *mapped, *folders}


@pytest.fixture
def leaves_nothing():
    before = traces()
    yield
    assert traces() <= before


@pytest.mark.parametrize(
    ("engine_opts", "message"),
    [
        ({"speculative_config": {"method": "ngram"}}, "speculative_config.*once per row"),
        ({"enable_batch_sharded_sampling": True}, "no one rank"),
        ({"kv_sharing_fast_prefill": True}, "skips layers"),
        ({"enable_dbo": True}, "micro-batch"),
        ({"masked_token_ids": [1]}, "changes the logits"),
        ({"prefill_context_parallel_size": 2}, "must be 1"),
        ({"logits_processors": [type("Mine", (), {"__module__": "__main__"})]}, "a module of its"),
        ({"runner": "pooling"}, "causal language model"),
    ],
)
def test_inexact_options_are_refused(tiny_model, leaves_nothing, engine_opts, message):
    with pytest.raises(ValueError, match=message):
        start(tiny_model, engine_opts)


def test_an_unknown_model_is_named(tmp_path, leaves_nothing):
    with pytest.raises(EngineStartError, match="nowhere"):
        start(str(tmp_path / "nowhere"))


def test_an_unknown_option_is_named(tiny_model, leaves_nothing):
    with pytest.raises(TypeError, match="unknown option 'batch_size'"):
        start(tiny_model, batch_size=5)
    with pytest.raises(TypeError, match="unexpected keyword argument 'disable_log_requests'"):
        start(tiny_model, {"disable_log_requests": True})


def test_without_vllm_the_error_says_what_to_install(tiny_model, monkeypatch):
    monkeypatch.setitem(sys.modules, "vllm", None)
    for load in (AsyncVirtualLM.from_name, ReferenceVirtualLM.from_name, ReferenceVirtualLM):
        with pytest.raises(ImportError, match=r"not installed.*`vllm` extra"):
            load(tiny_model)


def test_cleanup_closes_the_engines_sockets(tiny_model, leaves_nothing):
    with start(tiny_model) as lm:
        sockets = sockets_of(lm)
    assert [socket.closed for socket in sockets] == [True, True]


def test_too_little_memory_gives_the_cause(tiny_model, leaves_nothing):
    with pytest.raises(EngineStartError, match="less than requested memory"):
        start(tiny_model, {"kv_cache_memory_bytes": 1 << 50})


async def test_a_killed_core_fails_everyone(tiny_model, tiny_oracle, rng, leaves_nothing):
    with pytest.warns(UserWarning, match="not reused.*prefix caching is off") as caught:
        lm = start(tiny_model, {"enable_prefix_caching": False})
    with lm:
        assert sum("not reused" in str(warning.message) for warning in caught) == 1
        assert not lm.token_exact_kv
        await run_traffic(lm, {None: tiny_oracle}, rng, rounds=3, size=10)

        calls = [lm.next_token_logprobs(tokens(rng, 300)) for _ in range(3000)]
        calls = await once_the_engine_is_busy(lm, calls)
        sockets = sockets_of(lm)
        engine_processes(lm)[0].kill()
        await assert_answered_or_dead(calls)
        for call in (lambda: lm.next_token_logprobs_sync([1]), engine_of(lm).reports):
            with pytest.raises(EngineDeadError, match="engine has died"):
                call()
    assert [socket.closed for socket in sockets] == [True, True]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("worker", "dtype", "reason"),
    [
        ("IgnoresCopies", "float32", "forked row disagreed"),
        ("KeepsSampledTokens", "float32", "forked row disagreed"),
        ("RefusesCopies", "float32", "no block copies here"),
        ("LosesTheEndOfBlocks", "bfloat16", "at the end of a block"),
    ],
)
async def test_a_faulty_fast_path_is_caught_at_start_up(
    tiny_model, tiny_oracle, rng, leaves_nothing, worker, dtype, reason
):
    with pytest.warns(UserWarning, match=f"whole blocks only.*{reason}"):
        lm = start(tiny_model, {"worker_cls": f"tests.plugins.workers.{worker}", "dtype": dtype})
    with lm:
        assert reason in engine_of(lm).info.why_slower
        parent = tokens(rng, 40)
        lm.cache_kv(parent)
        for context in ([*parent, 1], [*parent, 2]):
            row = await lm.next_token_logprobs(context)
            assert_close(row, tiny_oracle.row(context), TOLERANCE if dtype == "float32" else 0.2)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("worker", "reason"),
    [("LosesFedTokens", "computed ahead disagreed"), ("RefusesFedTokens", "no tokens on the")],
)
async def test_faulty_overlap_is_caught_at_start_up(
    tiny_model, tiny_oracle, rng, leaves_nothing, worker, reason
):
    opts = {"worker_cls": f"tests.plugins.workers.{worker}", "async_scheduling": True}
    with pytest.warns(UserWarning, match=f"steps do not overlap.*{reason}"):
        lm = start(tiny_model, opts)
    with lm:
        await run_smc(lm, tiny_oracle, rng, 3, 4)
        assert lm.token_exact_kv and not lm.stats.guesses


@pytest.mark.parametrize(
    ("worker", "reason"),
    [("SkipsProcessors", "rows cannot be captured"), ("ZeroesEarlyStates", "inside a sequence")],
)
@pytest.mark.slow
def test_an_engine_with_wrong_rows_does_not_start(tiny_model, leaves_nothing, worker, reason):
    with pytest.raises(EngineStartError, match=reason):
        start(tiny_model, {"worker_cls": f"tests.plugins.workers.{worker}"})


@pytest.mark.slow
def test_an_engine_whose_rows_are_all_nan_does_not_start(tmp_path, leaves_nothing):
    with pytest.raises(EngineStartError, match="NaN or infinite"):
        start(nan.save_model(tmp_path, broken=slice(None)))
