"""Budgets, chunks and failures."""

from itertools import chain

import numpy as np
import pytest

from genlm.backend.llm._schedule import steps

from ..support import Oracle, assert_close, assert_rows, counted, tokens
from ..support.internals import runner_of
from ..support.models import build, exercise, running, serve

SLOT = 2 * 2 * 2 * 16 * 4  # layers, keys and values, key heads, head size, float32
both_paths = pytest.mark.parametrize("family", ["llama", "bloom"])


def test_kv_grows_with_distinct_tokens(rng, device):
    with serve(build()) as lm:
        prompt = tokens(rng, 200)
        lm.batch_next_token_logprobs_sync([[*prompt, token] for token in range(100)])
        ahead = 1 if device == "cpu" else 1.5  # only a CPU's untouched pages are free
        assert runner_of(lm).peak_kv_bytes == 300 * ahead * SLOT


@both_paths
def test_a_tight_budget_is_kept_and_changes_no_row(family, rng):
    model = build(family)
    with serve(model, kv_cache_bytes=130 * SLOT) as lm:
        for _ in range(2):
            exercise(lm, Oracle(model), rng)
        runner = runner_of(lm)
        assert 0 < runner.peak_kv_bytes <= 130 * SLOT
        assert runner.network.pool_bytes() <= 130 * SLOT


def test_a_context_beyond_the_budget_is_recomputed_with_a_warning(rng):
    model, contexts = build(), [tokens(rng, 50), tokens(rng, 5)]
    with serve(model, kv_cache_bytes=20 * SLOT) as lm, pytest.warns(match="room for 20 tokens"):
        assert_rows(lm.batch_next_token_logprobs_sync(contexts), contexts, Oracle(model))


def test_a_budget_of_zero_keeps_nothing(rng):
    model = build()
    with serve(model, kv_cache_bytes=0) as lm:
        exercise(lm, Oracle(model), rng)
        assert runner_of(lm).peak_kv_bytes == 0


@both_paths
def test_a_long_prompt_is_prefilled_in_chunks(family, rng):
    with serve(build(family), prefill_step_size=32) as lm, counted(lm) as used:
        lm.next_token_logprobs_sync(tokens(rng, 100))
    assert (used.forward_steps, used.tokens_computed) == (4, 100)


@both_paths
def test_logits_are_made_only_where_asked_and_a_chunk_at_a_time(family, rng, monkeypatch):
    model, context, tail = build(family), tokens(rng, 50), tokens(rng, 25)
    expected, rows = Oracle(model).score(context, tail), []
    with serve(model) as lm:
        monkeypatch.setattr(steps, "LOGITS_PER_CHUNK", 10 * 512)
        monkeypatch.setattr(steps, "LOGITS_PER_ACCELERATOR_CHUNK", 10 * 512)
        lm.cache_kv([0] * 80)  # snapshots are checked the first time that a context is so long
        running(lm).lm_head.register_forward_hook(lambda _, args, out: rows.append(out.shape[1]))
        with counted(lm) as used:
            assert_close(lm.score_sync(context, tail), expected)
        sizes = [10, 9, 6] if lm._front.info.device == "cpu" else [10, 10, 5]
    assert [count for count in rows if count > 1] == sizes
    assert used.tokens_computed == 74


@pytest.mark.parametrize(
    ("device", "most", "sizes"),
    [
        ("cpu", 6, [6, 5, 4, 6, 2]),
        ("cpu", 21, [21, 2]),
        ("cpu", 23, [23]),
        ("cpu", 0, [1] * 23),
        ("gpu", 6, [6, 6, 6, 5]),
        ("mps:0", 6, [6, 6, 6, 5]),
        ("cuda:0", 6, [12, 11]),
        ("cuda:0", 3, [6, 6, 6, 5]),
    ],
)
def test_chunks_shrink_only_on_a_cpu_and_cover_every_row(device, most, sizes, monkeypatch):
    monkeypatch.setattr(steps, "LOGITS_PER_CHUNK", most * 512)
    monkeypatch.setattr(steps, "LOGITS_PER_ACCELERATOR_CHUNK", 2 * most * 512)
    wanted = [("a", 3, np.arange(3, 10)), ("b", 0, np.arange(10, 11)), ("c", 5, np.arange(16, 31))]
    indices, chunks = steps.in_chunks(wanted, 512, device)
    places = [[(p.job, at) for p in chunk for at in range(p.start, p.end)] for chunk in chunks]
    assert list(map(len, indices)) == list(map(len, places)) == sizes
    assert list(zip(chain(*places), chain(*indices), strict=True)) == [
        ((job, first + n), row) for job, first, rows in wanted for n, row in enumerate(rows)
    ]


@both_paths
def test_a_failure_between_layers_leaves_no_half_written_state(family, rng):
    model, context = build(family), tokens(rng, 40)

    def fail(*_):
        raise MemoryError("no room")

    with serve(model) as lm:
        lm.cache_kv(context[:20])
        layers = running(lm).model.layers if family == "llama" else running(lm).transformer.h
        with layers[1].register_forward_pre_hook(fail), pytest.raises(MemoryError):
            lm.next_token_logprobs_sync(context)
        contexts = [context, [*context, 1]]
        assert_rows(lm.batch_next_token_logprobs_sync(contexts), contexts, Oracle(model))
