"""Rows and counts when contexts outnumber llama.cpp's sequences or outgrow its cache."""

import asyncio
import functools
import time

import pytest

from genlm.backend.llm import BackendError
from genlm.backend.llm._tokens import pack
from genlm.backend.llm.llama_cpp import _planner
from genlm.backend.llm.llama_cpp._sequences import SequenceMatch

from ..support import Oracle, assert_close, assert_rows, counted, fairness, load_plain, nan, tokens
from ..support.gguf_files import FAMILIES, save, serve
from ..support.gguf_writer import write_gguf
from ..support.internals import audit, engine_of, runner_of
from ..support.models import exercise
from ..support.traffic import run_traffic

GELU_TOLERANCE = 1e-2  # llama.cpp's CPU kernel looks GELU up in a float16 table


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    @functools.cache
    def get(family):
        file = save(tmp_path_factory.mktemp(family), family)
        oracle = Oracle(load_plain(file.parent))
        if family == "gemma3":
            oracle.tolerance = GELU_TOLERANCE
        return file, oracle

    return get


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"n_seq_max": 1},
        {"n_seq_max": 5, "prefill_step_size": 7},
        {"n_ctx": 200},
        {"n_ctx": 256, "n_seq_max": 12},
    ],
    ids=str,
)
async def test_mixed_traffic(model, family, options, rng):
    file, oracle = model(family)
    with serve(file, **options) as lm:
        reuse = "snapshot" if family in ("lfm2", "mamba") else "token"
        assert f"kv_reuse={reuse}" in repr(lm)
        lm.cache_kv(tokens(rng, 40))
        await run_traffic(lm, {None: oracle}, rng, rounds=8, size=14)
        audit(lm)


@pytest.mark.parametrize("family", ["llama", "lfm2", "mamba"])
def test_a_step_with_forks_is_one_decode_of_one_token_each(model, family, rng):
    file, oracle = model(family)
    with serve(file) as lm:
        exercise(lm, oracle, rng)
        population = [tokens(rng, 30)] * 16
        lm.batch_next_token_logprobs_sync(population)
        for _ in range(12):
            population = [[*c, token] for token, c in enumerate(rng.choices(population, k=16))]
            with counted(lm) as used:
                rows = lm.batch_next_token_logprobs_sync(population)
            assert (used.forward_steps, used.tokens_computed) == (1, 16)
        assert_rows(rows, population, oracle)
        audit(lm)


def test_resampling_frees_the_cells_of_the_dead(model, rng):
    with serve(model("llama")[0]) as lm:
        population = [tokens(rng, 30)]
        lm.batch_next_token_logprobs_sync(population)
        for _ in range(10):
            population = [[*c, token] for token, c in enumerate(rng.choices(population, k=16))]
            lm.batch_next_token_logprobs_sync(population)
        assert len(runner_of(lm)._sequences.live) == 16


def test_only_the_contexts_beyond_the_limit_on_sequences_are_recomputed(model, rng):
    file, oracle = model("llama")
    with serve(file) as lm:
        prompt = tokens(rng, 20)
        lm.cache_kv(prompt)
        population = [[*prompt, n] for n in range(300)]
        for step in range(1, 5):
            with counted(lm) as used:
                rows = lm.batch_next_token_logprobs_sync(population)
            assert used.forward_steps == 2
            assert used.tokens_computed <= 255 + 45 * step
            assert_rows(rows[::10], population[::10], oracle)
            population = [context + tokens(rng, 1) for context in population]
        audit(lm)


def test_a_full_cache_keeps_a_cached_prompt_and_takes_the_longest_context(model, rng):
    file, oracle = model("llama")
    with serve(file, n_ctx=256) as lm:
        assert lm.max_context_length == 256
        lm.cache_kv(prompt := tokens(rng, 60))
        strangers = [tokens(rng, 90) for _ in range(8)]
        assert_rows(lm.batch_next_token_logprobs_sync(strangers), strangers, oracle)
        with counted(lm) as used:
            lm.next_token_logprobs_sync([*prompt, 1])
        assert used.tokens_computed == 1
        longest = [prompt + tokens(rng, 196), tokens(rng, 256), prompt[:30] + tokens(rng, 226)]
        assert_rows(lm.batch_next_token_logprobs_sync(longest), longest, oracle)
        audit(lm)


def test_a_backtrack_to_before_an_overwritten_window_is_recomputed(model, rng):
    file, oracle = model("gemma3")
    with serve(file, n_ctx=256) as lm:
        context = [0, *tokens(rng, 131)]
        # The last evicts the first. It takes those 10 cells, and then the two after them.
        for each in ([1] * 10, context[:120], [2] * 120, context):
            assert_close(lm.next_token_logprobs_sync(each), oracle.row(each), GELU_TOLERANCE)
        for length, computed in ((10, 10), (60, 1)):
            with counted(lm) as used:
                row = lm.next_token_logprobs_sync(context[:length])
            assert used.tokens_computed == computed
            assert_close(row, oracle.row(context[:length]), GELU_TOLERANCE)


def test_a_sequence_that_stays_idle_is_dropped(model, rng, monkeypatch):
    monkeypatch.setattr(_planner, "_MAX_IDLE_STEPS", 4)
    with serve(model("llama")[0]) as lm:
        lm.cache_kv([1, 1, 1])
        lm.next_token_logprobs_sync([2, 2, 2])
        for length in range(1, 7):
            lm.next_token_logprobs_sync([3] * length)
        for token, computed in ((1, 1), (2, 4)):
            with counted(lm) as used:
                lm.next_token_logprobs_sync([token] * 4)
            assert used.tokens_computed == computed


def test_a_failed_decode_leaves_the_model_usable(model, rng):
    file, oracle = model("llama")
    with serve(file) as lm:
        context = tokens(rng, 9)
        lm.next_token_logprobs_sync(context)
        runner = runner_of(lm)
        engine_of(lm).call(lambda: runner._context.truncate(0, 4))  # behind the records' back
        with pytest.raises(BackendError, match=r"llama_decode failed.*consecutive"):
            lm.next_token_logprobs_sync([*context, 1])
        assert_close(lm.next_token_logprobs_sync([*context, 1]), oracle.row([*context, 1]))
        audit(lm)


def test_lfm2_has_no_hidden_states(model):
    with serve(model("lfm2")[0]) as lm, pytest.raises(ValueError, match="no hidden states"):
        lm.hidden_state_sync([1])


@pytest.mark.parametrize("family", ["llama", "mamba"])
async def test_hidden_states_between_ordinary_steps(model, family, rng):
    file, oracle = model(family)
    with serve(file, prefill_step_size=16) as lm:
        contexts = [tokens(rng, n) for n in (40, 3, 9)]
        state, rows = await asyncio.gather(
            lm.hidden_state(contexts[2]), lm.batch_next_token_logprobs(contexts)
        )
        assert_rows(rows, contexts, oracle)
        logits = oracle.model.lm_head(state).detach()
        assert_close(logits[: oracle.width].log_softmax(0), rows[2])
        exercise(lm, oracle, rng)


@pytest.mark.parametrize("check", nan.CHECKS)
@pytest.mark.parametrize("family", ["llama", "lfm2", "mamba"])
async def test_nan(family, check, tmp_path, rng):
    path = nan.save_model(tmp_path, tie_word_embeddings=False, **FAMILIES[family])
    with serve(write_gguf(path)) as lm:
        await check(lm, nan.oracle(path), rng)


@pytest.mark.parametrize("check", fairness.CHECKS)
@pytest.mark.parametrize("family", ["llama", "mamba"])
async def test_fairness(model, family, check, rng):
    with serve(model(family)[0], prefill_step_size=48) as lm:
        runner = runner_of(lm)
        forward = runner.forward
        runner.forward = lambda *args: time.sleep(fairness.PASS_SECONDS) or forward(*args)
        await check(lm, rng)
        audit(lm)


def test_a_sequence_outlives_one_that_reaches_its_old_end_in_the_same_decode(model):
    with serve(model("lfm2")[0]) as lm:
        sequences, nothing = runner_of(lm)._sequences, SequenceMatch(None, 0)
        sequences.clear()
        ahead, behind = sequences.fork(nothing), sequences.fork(nothing)
        sequences.append({ahead: pack([1, 2])})
        sequences.append({behind: pack([1, 2]), ahead: pack([3])})
        assert list(sequences.live) == [ahead, behind]
        assert sequences.find(pack([1, 2, 3, 4])) == (ahead, 3)
