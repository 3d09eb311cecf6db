"""Real engines too small for their traffic, on both schedulers and both transports."""

import asyncio
import contextlib
import os
import random
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ..support import (
    WIDTH,
    assert_close,
    assert_rows,
    counted,
    fairness,
    nan,
    save_adapter,
    tokens,
)
from ..support.ahead import run_overlapped_traffic, run_smc
from ..support.engines import BLOCK_BYTES, once_the_engine_is_busy, start
from ..support.internals import audit, engine_of, on_workers, overlapping
from ..support.prefixes import forgetting_after
from ..support.traffic import run_traffic
from ..support.vllm_inputs import exercise_soft_prompts

pytestmark = pytest.mark.slow

CRAMPED = {
    "worker_cls": "tests.plugins.workers.Slowed",
    "worker_extension_cls": "tests.plugins.workers.Inspector",
    "max_num_seqs": 6,
    "max_num_batched_tokens": 48,
    "kv_cache_memory_bytes": 12 * BLOCK_BYTES,
}


@pytest.fixture(scope="module")
def engines(tmp_path_factory):
    """Two different models, alive at once: name -> (model, oracle, folder)."""
    setups = {
        "by token": ({"logits_processors": ["tests.plugins.workers:Vandal"]}, {}),
        "by block": ({}, {"token_exact_kv": False, "shared_memory": False}),
    }
    with contextlib.ExitStack() as stack:
        made = {}
        for seed, (name, (engine_opts, options)) in enumerate(setups.items()):
            path = nan.save_model(tmp_path_factory.mktemp("cramped"), seed=seed)
            lm = stack.enter_context(start(path, CRAMPED | engine_opts, cache_size=0, **options))
            made[name] = lm, nan.oracle(path), Path(path)
        yield made


@pytest.fixture(scope="module", params=["by token", "by block"])
def engine(engines, request):
    return engines[request.param][:2]


@pytest.mark.equivalence
def test_the_engines_are_the_intended_ones(engines):
    version, runner = os.environ.get("EXPECTED_VLLM", "0.32.0/v1").split("/")
    import vllm

    assert vllm.__version__.startswith(version)
    for name, (lm, _, _) in engines.items():
        assert f"capture_{runner}" in engine_of(lm).launch.llm.model_config.logits_processors[0]
        assert on_workers(lm, "environment", "TRITON_F32_DEFAULT") == ["ieee"]
        assert lm.token_exact_kv == (engine_of(lm).shared is not None) == (name == "by token")


@pytest.mark.equivalence
async def test_a_users_processor_runs_and_changes_no_row(engines, rng):
    lm, oracle, folder = engines["by token"]
    (folder / "vandal").unlink()
    context = tokens(rng, 5)
    assert_close(await lm.next_token_logprobs(context), oracle.row(context))
    assert (folder / "vandal").read_text() == "512"


@pytest.mark.equivalence
async def test_soft_prompts_that_span_steps(engine, rng):
    lm, oracle = engine
    await exercise_soft_prompts(lm, {None: oracle}, rng, overlaps=lm.token_exact_kv)


@pytest.mark.equivalence
async def test_contexts_that_grow_past_a_block_keep_their_requests(engines, rng):
    lm, oracle, _ = engines["by token"]
    sequences, held = [tokens(rng, 35) for _ in range(2)], []
    for length in range(30, 36):
        contexts = [sequence[:length] for sequence in sequences]
        assert_rows(await lm.batch_next_token_logprobs(contexts), contexts, oracle)
        held += on_workers(lm, "request_ids")
    assert len(held[1]) == 2  # the prefill takes two steps
    assert held[1:] == [held[1]] * 5


async def test_two_models_keep_their_own_rows(engines, rng):
    context = tokens(rng, 5)
    rows = await asyncio.gather(*[lm.next_token_logprobs(context) for lm, *_ in engines.values()])
    for row, (_, oracle, _) in zip(rows, engines.values(), strict=True):
        assert_close(row, oracle.row(context))
    assert (rows[0] - rows[1]).abs().max() > 1


@pytest.mark.equivalence
async def test_more_contexts_than_a_step_holds(engine, rng):
    lm, oracle = engine
    contexts = [tokens(rng, 3) for _ in range(20)]
    with counted(lm) as used:
        assert_rows(await lm.batch_next_token_logprobs(contexts), contexts, oracle)
    assert used.forward_steps == 4


@pytest.mark.equivalence
async def test_chunked_prefill_with_every_kind_of_query(engine, rng):
    lm, oracle = engine
    a, b, c, ids = tokens(rng, 150), tokens(rng, 130), tokens(rng, 100), tokens(rng, 5)
    row, scores, rows, top, chosen, drawn = await asyncio.gather(
        lm.next_token_logprobs(a),
        lm.score(b[:20], b[20:]),
        lm.batch_next_token_logprobs([c[:n] for n in range(40, 101)]),
        lm.top_logprobs(a[:97], 3),
        lm.token_logprobs(b[:96], ids),
        lm.sample_next([*a, 1], ids),
    )
    assert_close(row, oracle.row(a))
    assert_close(scores, oracle.score(b[:20], b[20:]))
    assert_close(rows, oracle.rows(c)[39:])
    assert_close(top.logprobs, oracle.row(a[:97]).topk(3).values)
    assert_close(chosen, oracle.row(b[:96])[ids])
    assert_close(drawn.logprob + drawn.log_mass, oracle.row([*a, 1])[drawn.token_id])


@pytest.mark.equivalence
@settings(max_examples=2)
@given(seed=st.integers(0, 2**32))
def test_mixed_traffic_under_eviction(engine, seed):
    lm, oracle = engine
    asyncio.run(run_traffic(lm, {None: oracle}, random.Random(seed), rounds=5, size=14))
    audit(lm)


@pytest.mark.equivalence
async def test_overlapped_traffic_under_eviction_and_cancellation(engines, rng):
    lm, oracle, _ = engines["by token"]
    await run_overlapped_traffic(lm, {None: oracle}, rng, rounds=4, size=14, cancel=0.4)
    assert not engine_of(engines["by block"][0]).allow_overlap(True)


@pytest.mark.filterwarnings("ignore::genlm.backend.llm.KVCacheWarning")
@pytest.mark.parametrize(("size", "length"), [(5, 60), (14, 29), (40, 5)])
async def test_running_ahead_of_more_than_fits(engines, rng, size, length):
    lm, oracle, _ = engines["by token"]
    with overlapping(lm):
        await asyncio.gather(*[run_smc(lm, oracle, rng, size, 6, length) for _ in range(2)])
        audit(lm)


@pytest.mark.parametrize(("count", "length"), [(20, 3), (5, 70)], ids=["seats", "KV"])
@pytest.mark.filterwarnings("ignore::genlm.backend.llm.KVCacheWarning")
async def test_overlap_adds_no_work_to_generations_that_take_turns(engines, rng, count, length):
    lm, _, _ = engines["by token"]
    prompts, runs = [[n, *tokens(rng, length)] for n in range(count)], []
    for mode in contextlib.nullcontext(), overlapping(lm):
        lm.clear_cache()
        with mode, counted(lm) as used:
            batch = await lm.batch_generate(prompts, 30, stop_ids=[], allowed=range(WIDTH), seed=0)
        runs.append(([made.token_ids for made in batch], used.tokens_computed))
    (plain, before), (overlapped, after) = runs
    assert plain == overlapped
    assert after <= 1.1 * before


async def test_the_longest_context_gets_no_guess_past_it(engines, rng):
    lm, oracle, _ = engines["by token"]
    with overlapping(lm), counted(lm) as used:
        await run_smc(lm, oracle, rng, 1, 3, lm.max_context_length - 2)
    assert used.guesses == 2


async def test_a_short_call_passes_overlapped_rollouts(engines, rng):
    lm, _, folder = engines["by token"]
    rollouts = lm.batch_generate([[n] for n in range(60)], 200, stop_ids=[], allowed=range(WIDTH))
    (folder / "delay").write_text(str(fairness.PASS_SECONDS))
    try:
        with overlapping(lm):
            async with fairness.under_way(lm, rollouts):
                passes = [await fairness.passes_for_a_short_call(lm, rng) for _ in range(3)]
    finally:
        (folder / "delay").unlink()
    assert max(passes) <= 3 + 1


async def test_forks_of_the_longest_context(engine, rng):
    lm, oracle = engine
    parent = tokens(rng, lm.max_context_length - 1)
    contexts = [parent, *([*parent, token] for token in range(4))]
    assert_rows(await lm.batch_next_token_logprobs(contexts), contexts, oracle)


async def test_block_reuse_recomputes_only_the_last_block(engines, rng):
    lm, oracle, _ = engines["by block"]
    context = tokens(rng, 70)
    lm.cache_kv(context)
    with counted(lm) as used:
        assert_close(await lm.next_token_logprobs([*context, 1]), oracle.row([*context, 1]))
    assert (used.tokens_computed, used.tokens_reused) == (7, 64)


async def test_a_storm_of_cancellations_and_timeouts(engine, rng):
    lm, oracle = engine

    async def impatient(context, seconds):
        with contextlib.suppress(TimeoutError):
            return await asyncio.wait_for(lm.next_token_logprobs(context), seconds)

    for _ in range(5):
        contexts = [tokens(rng, rng.randint(1, 8)) for _ in range(150)]
        limits = [rng.random() ** 4 / 10 if n % 10 else None for n in range(150)]
        rows = await asyncio.gather(*map(impatient, contexts, limits))
        assert any(row is None for row in rows)
        assert all(row is not None for row in rows[::10])  # those that wait for as long as it takes
        for context, row in zip(contexts, rows, strict=True):
            if row is not None:
                assert_close(row, oracle.row(context))
    await run_traffic(lm, {None: oracle}, rng, rounds=5, size=20, cancel=0.6)
    audit(lm)


async def test_five_thousand_callers(engine, rng):
    """Far more than there are transport slots, on a KV cache of a few hundred tokens."""
    lm, oracle = engine
    prompts = [tokens(rng, 33) for _ in range(10)]
    contexts = [[*prompt, token] for prompt in prompts for token in range(WIDTH)]
    rows = await asyncio.gather(*map(lm.next_token_logprobs, contexts))
    with torch.no_grad():
        logits = oracle.model(torch.tensor(contexts), logits_to_keep=1).logits[
            :, -1, : oracle.width
        ]
    assert_close(torch.stack(rows), logits.log_softmax(-1))
    audit(lm)


async def test_masks_are_sent_once_and_survive_turnover(engine, rng, monkeypatch):
    lm, _ = engine
    sent, send = [], engine_of(lm)._send
    monkeypatch.setattr(
        engine_of(lm),
        "_send",
        lambda rank, message: sent.extend(message.packet.new) or send(rank, message),
    )
    context = tokens(rng, 4)
    for _ in range(3):
        await asyncio.gather(*[lm.sample_next(context, [4, 5, 6]) for _ in range(4)])
    assert len(sent) == 1
    with forgetting_after(50):
        for start_id in (0, 100, 200, 300, 400, 0):
            ids = range(start_id, start_id + 100)
            draws = await asyncio.gather(*[lm.sample_next(context, [i]) for i in ids])
            assert [drawn.token_id for drawn in draws] == list(ids)
    held = engine_of(lm)._encoders[0]._others
    assert len(held._current) + len(held._previous) <= 356


@pytest.mark.equivalence
@pytest.mark.parametrize("check", nan.CHECKS)
async def test_nan(engine, rng, check):
    await check(*engine, rng)


@pytest.mark.parametrize("name", ["by token", "by block"])
@pytest.mark.parametrize("check", fairness.CHECKS)
async def test_fairness(engines, name, rng, check):
    lm, _, folder = engines[name]
    (folder / "delay").write_text(str(fairness.PASS_SECONDS))
    try:
        await check(lm, rng)
    finally:
        (folder / "delay").unlink()
    audit(lm)


@pytest.mark.parametrize("name", ["by token", "by block"])
async def test_a_cancellation_cuts_a_prefill_at_the_end_of_a_step(engines, name, rng):
    lm, oracle, folder = engines[name]
    context = tokens(rng, 4 * CRAMPED["max_num_batched_tokens"] + 1)
    (folder / "delay").write_text("0.1")
    try:
        calls = map(lm.next_token_logprobs, [context[:-1], context])  # these make one job
        shorter, longer = await once_the_engine_is_busy(lm, calls)
        assert longer.cancel()
        assert_close(await shorter, oracle.row(context[:-1]))
    finally:
        (folder / "delay").unlink()
    assert_close(await lm.next_token_logprobs(context[:3]), oracle.row(context[:3]))
    audit(lm)


def test_lora_needs_an_engine_with_lora(engines, tiny_model, tmp_path):
    save_adapter(tiny_model, tmp_path, 0)
    with pytest.raises(ValueError, match="'enable_lora': True"):
        engines["by token"][0].add_new_lora(tmp_path)
