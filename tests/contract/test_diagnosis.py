"""What tells a user why a run is slow, and the calls that a cached row answers."""

import asyncio
import logging
import re
import warnings

import pytest
import torch

from genlm.backend.llm import KVCacheWarning, MockAsyncLM, Stats
from genlm.backend.llm._schedule import cached_answers

from ..support import assert_close, counted, load, tokens
from ..support.backends import OPTIONS
from ..support.engines import BLOCK_BYTES
from ..support.internals import audit, runner_of
from ..support.models import tokenizer
from ..support.research import grow

TOKEN_BYTES = BLOCK_BYTES // 32
SMALL_ENGINE = {"engine_opts": {"dtype": "float32", "kv_cache_memory_bytes": 16 * BLOCK_BYTES}}
# Each has room for 480 tokens, with the option that its warning must name.
CRAMPED = {
    "hf": ("hf", {"kv_cache_bytes": 480 * TOKEN_BYTES}, "raise kv_cache_bytes"),
    "mlx": ("mlx", {"kv_cache_bytes": 480 * TOKEN_BYTES}, "raise kv_cache_bytes"),
    "remote": ("remote", {"kv_cache_bytes": 480 * TOKEN_BYTES}, "the server's kv_cache_bytes"),
    "llama_cpp": ("llama_cpp", OPTIONS["llama_cpp"] | {"n_ctx": 480}, r"n_ctx \(now 480\)"),
    "vllm": ("vllm", SMALL_ENGINE, "kv_cache_memory_bytes in engine_opts"),
    "vllm-blocks": ("vllm", SMALL_ENGINE | {"token_exact_kv": False}, "kv_cache_memory_bytes"),
}


@pytest.mark.parametrize(
    "kind",
    [pytest.param(k, marks=pytest.mark.equivalence) if "vllm" in k else k for k in CRAMPED],
)
def test_a_population_that_does_not_fit_is_warned_of_once(kind, tiny_model, rng):
    backend, options, remedy = CRAMPED[kind]
    with load(tiny_model, backend, options) as lm, warnings.catch_warnings():
        warnings.simplefilter("error", KVCacheWarning)
        assert grow(lm, rng, 2, 90).tokens_evicted == 0
        for _ in range(4):  # populations that fit evict only those before them
            grow(lm, rng, 4, 90)
        stats = lm.stats
        assert stats.tokens_evicted > 800
        if kind != "vllm-blocks":  # which computes parts of blocks again, and never keeps those
            assert 0 < stats.tokens_computed - stats.tokens_evicted <= 480
        with pytest.raises(KVCacheWarning, match=remedy):
            grow(lm, rng, 10, 90)
        assert grow(lm, rng, 10, 90).tokens_computed > 2 * 10 * 93
        audit(lm)


def test_contexts_that_grow_by_many_tokens_are_warned_of_too(tiny_model, rng):
    with load(tiny_model, "hf", CRAMPED["hf"][1]) as lm, pytest.warns(KVCacheWarning):
        contexts = [tokens(rng, 60 + n) for n in range(10)]
        for _ in range(2):
            lm.batch_next_token_logprobs_sync(contexts)
            contexts = [context + tokens(rng, 70) for context in contexts]


def test_stats_can_be_subtracted():
    names = ["rows_served", "cache_hits", "forward_steps", "tokens_computed", "tokens_reused"]
    earlier = Stats(**dict.fromkeys(names, 2))
    later = Stats(**dict.fromkeys(names, 5), tokens_evicted=3)
    assert later - earlier == Stats(**dict.fromkeys([*names, "tokens_evicted"], 3))
    with pytest.raises(TypeError):
        later - 1


@pytest.mark.equivalence
@pytest.mark.usefixtures("no_guesses")
def test_the_debug_log_has_a_line_for_each_step(lm, backend, rng, caplog):
    with caplog.at_level(logging.DEBUG, "genlm.backend"), counted(lm) as used:
        lm.batch_generate_sync([tokens(rng, 7), tokens(rng, 9)], 5, stop_ids=[])
    own = [r for r in caplog.records if backend != "remote" or r.threadName == "genlm-client"]
    text = "\n".join(record.getMessage() for record in own)
    lines = re.findall(r"step \d+: 2 contexts, (\d+) tokens computed, (\d+) reused, .* ms", text)
    assert len(lines) == used.forward_steps == 5
    assert sum(int(computed) for computed, _ in lines) == used.tokens_computed
    assert sum(int(reused) for _, reused in lines) == used.tokens_reused
    caplog.clear()
    lm.generate_sync(tokens(rng, 7), 2)
    assert not caplog.records


async def ask_about(lm, context):
    shaped = {"top_p": 0.9, "top_k": 40, "logit_bias": {3: 2.0}}
    return await asyncio.gather(
        lm.top_logprobs(context, 5),
        lm.batch_top_logprobs([context] * 2, 40),
        lm.token_logprobs(context, [7, 3, 7]),
        lm.token_logprobs(context, []),
        lm.sample_next(context, range(100), seed=1),
        lm.sample_next(context, [], seed=1),
        lm.sample_next(context, temperature=0),
        lm.batch_sample_next([context] * 6, temperature=1.5, seed=2, **shaped),
    )


@pytest.mark.equivalence
async def test_a_cached_row_gives_the_same_answers_with_no_step(lm, rng):
    context = tokens(rng, 20)
    computed = await ask_about(lm, context)
    row = await lm.next_token_logprobs(context)
    with counted(lm) as used:
        cached = await ask_about(lm, context)
    assert (used.forward_steps, used.cache_hits, used.rows_served) == (0, 14, 14)
    for answers in computed, cached:
        answers[-1] = [(*draw, draw.model_logprob) for draw in answers[-1]]
    assert cached.pop(5) == computed.pop(5) == (None, -torch.inf, -torch.inf)
    torch.testing.assert_close(cached, computed, atol=1e-4, rtol=0)
    assert torch.equal(cached[0].logprobs, row.topk(5).values)
    cached[2].zero_()
    assert torch.equal(await lm.next_token_logprobs(context), row)
    lm.clear_cache()
    with counted(lm) as used:
        await lm.top_logprobs(context, 1)
    assert (used.forward_steps, used.cache_hits) == (1, 0)
    audit(lm)


def test_more_cached_draws_than_the_engine_has_places(rng, monkeypatch):
    monkeypatch.setattr(cached_answers, "CELLS_AT_ONCE", 500 * 8)
    with MockAsyncLM(tokenizer()) as lm:
        row = lm.next_token_logprobs_sync([1])
        with counted(lm) as used:
            draws = lm.batch_sample_next_sync([[1]] * 9000 + [[2]])
        assert (used.forward_steps, used.cache_hits) == (1, 9000)
        assert_close([d.model_logprob for d in draws[:-1]], row[[d.token_id for d in draws[:-1]]])

        runner_of(lm).info = runner_of(lm).info._replace(device="cuda:0")
        for count, steps in (8, 0), (9, 1):  # an accelerator draws many faster than the host
            with counted(lm) as used:
                lm.batch_sample_next_sync([[1]] * count)
            assert used.forward_steps == steps
        audit(lm)


def test_a_cached_dead_end_gives_no_draw(monkeypatch):
    monkeypatch.setattr(MockAsyncLM, "_get_logprobs", lambda *_: torch.full([500], -torch.inf))
    with MockAsyncLM(tokenizer()) as lm:
        lm.next_token_logprobs_sync([1])
        for temperature in 0, 1:
            assert lm.sample_next_sync([1], temperature=temperature).token_id is None
        assert lm.stats.forward_steps == 1
