"""Token-exact reuse for windowed, multimodal and recurrent models, on real engines.

A windowed family and two hybrids run by default. `--all-families` adds the rest.
"""

import asyncio
import warnings

import pytest

from genlm.backend import AsyncVirtualLM

from ..support import assert_close, counted, save_adapter, tokens
from ..support.ahead import run_overlapped_traffic
from ..support.families import FAMILIES, save
from ..support.grammars import assert_a_pass_for_each_choice
from ..support.internals import audit, engine_of, on_workers
from ..support.research import assert_takes_a_peft_model, exercise_research
from ..support.updates import exercise_updates
from ..support.vllm_inputs import exercise_soft_prompts

IN_CI = ("gemma3_text", "granitemoehybrid", "lfm2")
STARVED = {
    "num_gpu_blocks_override": 48,
    "max_num_batched_tokens": 64,
    "kv_cache_memory_bytes": 1 << 28,
}
PLUGINS = {
    "worker_cls": "tests.plugins.workers.CopiesAsOnAGpu",
    "worker_extension_cls": "tests.plugins.workers.Inspector",
}


def pytest_generate_tests(metafunc):
    if "family" in metafunc.fixturenames:
        everything = metafunc.config.getoption("all_families")
        metafunc.parametrize("family", FAMILIES if everything else IN_CI)


def start(path, engine_opts):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*whole blocks only")
        return AsyncVirtualLM.from_name(path, engine_opts, cache_size=0)


async def assert_one_token_per_context(lm, oracles, rng):
    """An SMC run past the window, with a fork that comes late, and then scores."""
    prompt = tokens(rng, 117)
    for name, oracle in oracles.items():
        history = [[[*prompt, token] for token in range(6)]]
        with counted(lm) as used:
            await lm.batch_next_token_logprobs(history[0], name)
        assert used.tokens_computed == 117 + 6
        for step in range(4):
            parents = [*rng.choices(history[-1], k=5), rng.choice(history[max(step - 1, 0)])]
            history.append([[*parent, 10 * step + n] for n, parent in enumerate(parents)])
            with counted(lm) as used:
                rows = await asyncio.gather(*[lm.next_token_logprobs(c, name) for c in history[-1]])
            assert (used.forward_steps, used.tokens_computed) == (1, 6)
            for row, context in zip(rows, history[-1], strict=True):
                assert_close(row, oracle.row(context), oracle.tolerance)
        pairs = [(history[-1][0], [n, *tokens(rng, 9)]) for n in range(4)]
        with counted(lm) as used:
            scores = await lm.batch_score(pairs, name)
        assert used.tokens_computed <= 40
        assert_close(scores[0], oracle.score(*pairs[0]), oracle.tolerance)


async def assert_a_fork_after_a_long_run(lm, oracle, rng):
    """One request goes on past 128 tokens. Its earlier states must have been kept whole."""
    ids = tokens(rng, 132)
    for length in range(126, 133):
        row = await lm.next_token_logprobs(ids[:length])
    assert_close(row, oracle.row(ids), oracle.tolerance)
    forks = [[*ids[:length], 0] for length in (128, 131)]
    with counted(lm) as used:
        rows = await lm.batch_next_token_logprobs(forks)
    assert used.tokens_computed == len(forks)
    for row, fork in zip(rows, forks, strict=True):
        assert_close(row, oracle.row(fork), oracle.tolerance)


async def assert_forks_at_the_end_of_a_block(lm, oracle, rng):
    block = max(engine_of(lm).report.block_size, 32)  # it is 1 where no layer attends
    parent = tokens(rng, min(block, lm.max_context_length - 1) - 3)
    for _ in range(4):
        lm.cache_kv(parent)
        children = [[*parent, token] for token in range(3)]
        with counted(lm) as used:
            rows = await lm.batch_next_token_logprobs(children)
        assert used.tokens_computed == len(children)
        for row, child in zip(rows, children, strict=True):
            assert_close(row, oracle.row(child), oracle.tolerance)
        parent = children[-1]


@pytest.mark.equivalence
@pytest.mark.slow
async def test_a_family_on_vllm(family, tmp_path, rng):
    oracle = save(family, tmp_path)
    dtype = "bfloat16" if "linear_num_value_heads" in FAMILIES[family] else None
    with start(tmp_path, STARVED | PLUGINS | {"dtype": dtype}) as lm:
        (groups,) = on_workers(lm, "windows")
        assert all(len(set(windows)) == 1 for windows in groups)  # or FlashInfer would refuse it
        if "bfloat16" in repr(lm):
            oracle.tolerance = 0.1
            context = tokens(rng, 20)  # a state that is one token stale must be past that
            stale = oracle.row(context[:-2] + context[-1:])
            assert (oracle.row(context) - stale).abs().max() > 3 * oracle.tolerance
        await assert_one_token_per_context(lm, {None: oracle}, rng)
        await assert_forks_at_the_end_of_a_block(lm, oracle, rng)
        await assert_a_fork_after_a_long_run(lm, oracle, rng)
        await assert_a_pass_for_each_choice(lm, rng)
        await run_overlapped_traffic(lm, {None: oracle}, rng, rounds=6, size=14)
        await exercise_soft_prompts(lm, {None: oracle}, rng)
        exercise_research(lm, oracle, rng)
        audit(lm)
        exercise_updates(lm, oracle, tmp_path, tmp_path / "updates", rng, singles=4)


@pytest.mark.slow
async def test_a_hybrid_with_an_adapter_on_two_workers(tmp_path, rng, monkeypatch):
    monkeypatch.setenv("VLLM_CPU_SIM_MULTI_NUMA", "1")
    oracles = {None: save("granitemoehybrid", tmp_path / "model")}
    oracles["a"] = save_adapter(tmp_path / "model", tmp_path / "a", 0, ("q_proj", "v_proj"))
    with start(
        tmp_path / "model", STARVED | {"tensor_parallel_size": 2, "enable_lora": True}
    ) as lm:
        lm.add_new_lora(tmp_path / "a", "a")
        await assert_one_token_per_context(lm, oracles, rng)
        await run_overlapped_traffic(lm, oracles, rng, rounds=4, size=10)
        await exercise_soft_prompts(lm, oracles, rng)
        assert_takes_a_peft_model(lm, oracles[None], rng)
