"""Scores, top-k, chosen ids and masked draws, on every backend."""

import asyncio
import math

import numpy as np
import pytest
import torch

from ..support import WIDTH, assert_close, assert_frequencies, counted, tokens
from ..support.backends import with_kv


@pytest.mark.equivalence
async def test_score_does_not_depend_on_what_came_before(lm, oracle, rng):
    sequence = tokens(rng, 90)
    for cut in (40, 40, 1, 64, 89, 33):
        pair = sequence[:cut], sequence[cut:]
        assert_close(await lm.score(*pair), oracle.score(*pair))
    assert_close(lm.score_sync(*pair), oracle.score(*pair))


async def test_batch_score(lm, oracle, rng, capsys):
    context = tokens(rng, 10)
    pairs = [(context, tokens(rng, 1 + n % 5)) for n in range(20)]
    pairs += [pairs[3], (context, pairs[4][1][:2])]
    quiet = await lm.batch_score(pairs)
    assert "scoring" not in capsys.readouterr().err
    shown = lm.batch_score_sync(iter(pairs), progress=True)
    assert "22/22" in capsys.readouterr().err
    for pair, a, b in zip(pairs, quiet, shown, strict=True):
        assert_close(a, oracle.score(*pair))
        assert_close(b, oracle.score(*pair))


async def test_empty_continuation(lm, rng):
    with counted(lm) as used:
        scores = await lm.score(tokens(rng, 3), [])
    assert (scores.shape, scores.dtype, used.forward_steps) == ((0,), torch.float32, 0)
    assert await lm.batch_score([]) == []


@with_kv
@pytest.mark.equivalence
async def test_scoring_reuses_the_context_and_takes_one_step(lm, oracle, rng):
    context = tokens(rng, 200)
    lm.cache_kv(context)
    pairs = [(context, [n, *tokens(rng, 9)]) for n in range(8)]
    with counted(lm) as used:
        scores = await lm.batch_score(pairs)
    assert used.forward_steps == 1
    assert 73 <= used.tokens_computed <= 80
    for pair, actual in zip(pairs, scores, strict=True):
        assert_close(actual, oracle.score(*pair))


async def test_top_logprobs(lm, oracle, rng):
    context = tokens(rng, 6)
    row = oracle.row(context)
    for top, k in (
        (await lm.top_logprobs(context, 5), 5),
        (lm.top_logprobs_sync(context, 500), 500),
    ):
        assert top.token_ids.dtype == torch.int64
        assert len(set(top.token_ids.tolist())) == k
        assert_close(top.logprobs, row.topk(k).values)
        assert_close(top.logprobs, row[top.token_ids])


async def test_token_logprobs_keeps_order_and_repeats(lm, oracle, rng):
    context, candidates = tokens(rng, 6), [499, 3, 3, 0]
    assert_close(await lm.token_logprobs(context, candidates), oracle.row(context)[candidates])
    assert_close(lm.token_logprobs_sync(context, candidates), oracle.row(context)[candidates])
    assert (await lm.token_logprobs(context, [])).shape == (0,)


@pytest.mark.parametrize("temperature", [1.0, 0.3, 2.5])
async def test_sample_next_reports_its_probabilities(lm, oracle, rng, temperature):
    context, ids = tokens(rng, 6), sorted(set(tokens(rng, 40)))
    tempered = (oracle.row(context) / temperature).log_softmax(0)
    mask = np.isin(np.arange(WIDTH), ids)
    forms = [ids, ids + ids, set(ids), torch.tensor(ids), mask, torch.tensor(mask), mask.tolist()]
    draws = await asyncio.gather(*[lm.sample_next(context, f, temperature, seed=5) for f in forms])
    draws.append(lm.sample_next_sync(context, ids, temperature, seed=5))
    assert len({drawn.token_id for drawn in draws}) == 1
    for drawn in draws:
        assert drawn.token_id in ids
        assert_close(drawn.log_mass, tempered[ids].logsumexp(0))
        assert_close(drawn.logprob, tempered[drawn.token_id] - tempered[ids].logsumexp(0))
        assert_close(drawn.log_weight, oracle.row(context)[drawn.token_id] - drawn.logprob)
    free = await lm.sample_next(context, temperature=temperature)
    assert free.log_mass == 0
    assert_close(free.logprob, tempered[free.token_id])


async def test_sample_next_at_and_near_temperature_zero(lm, oracle, rng):
    context = tokens(rng, 6)
    best, second, third = oracle.row(context).topk(3).indices.tolist()
    for temperature in (0, 1e-9, 1e-300):
        assert await lm.sample_next(context, None, temperature) == (best, 0, 0)
        assert await lm.sample_next(context, [third, best], temperature) == (best, 0, 0)
        drawn = await lm.sample_next(context, [third, second], temperature)
        assert drawn[:2] == (second, 0)
        assert drawn.log_mass < -1e3


async def test_a_dead_particle_stops_nobody(lm, rng):
    context = tokens(rng, 6)
    *dead, alive = await asyncio.gather(
        lm.sample_next(context, []),
        lm.sample_next(context, torch.zeros(WIDTH, dtype=torch.bool), 0.5),
        lm.sample_next(context, [], 0),
        lm.sample_next(context, [9]),
    )
    assert dead == [(None, -math.inf, -math.inf)] * 3
    assert [drawn.log_weight for drawn in dead] == [-math.inf] * 3
    assert (alive.token_id, alive.logprob) == (9, 0)


@pytest.mark.equivalence
async def test_seeded_draws_follow_the_restricted_distribution(lm, oracle, rng):
    context, ids = tokens(rng, 6), list(range(0, WIDTH, 7))
    draws = await asyncio.gather(*[lm.sample_next(context, ids, 0.8, seed=s) for s in range(3000)])
    logits = torch.full((WIDTH,), -math.inf)
    logits[ids] = oracle.row(context)[ids] / 0.8
    assert_frequencies([drawn.token_id for drawn in draws], logits.softmax(0))


async def test_identical_contexts_share_a_row_and_draw_independently(lm, rng):
    context = tokens(rng, 6)
    lm.cache_kv(context)
    with counted(lm) as used:
        draws = await asyncio.gather(*[lm.sample_next(context, None, 5.0) for _ in range(100)])
    assert (used.forward_steps, used.tokens_computed) == (1, 1)
    assert len({drawn.token_id for drawn in draws}) > 50


@pytest.mark.equivalence
async def test_all_kinds_share_a_step(lm, oracle, rng):
    a, b, tail = tokens(rng, 6), tokens(rng, 9), tokens(rng, 4)
    with counted(lm) as used:
        row, scores, top, chosen, drawn = await asyncio.gather(
            lm.next_token_logprobs(a + tail[:1]),
            lm.score(a, tail),
            lm.top_logprobs(a, 2),
            lm.token_logprobs(b, tail),
            lm.sample_next(b, tail),
        )
    assert used.forward_steps == 1
    assert_close(row, oracle.row(a + tail[:1]))
    assert_close(scores, oracle.score(a, tail))
    assert_close(top.logprobs, oracle.row(a).topk(2).values)
    assert_close(chosen, oracle.row(b)[tail])
    assert_close(drawn.logprob + drawn.log_mass, oracle.row(b)[drawn.token_id])


@with_kv
async def test_scoring_needs_a_context(lm):
    with pytest.raises(ValueError, match="BOS"):
        await lm.score([], [1, 2])


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda lm: lm.top_logprobs([1], 0), ValueError, "k must be at least 1"),
        (lambda lm: lm.top_logprobs([1], 501), ValueError, "k must be at most 500"),
        (lambda lm: lm.top_logprobs([1], 2.0), TypeError, "k must be an integer"),
        (lambda lm: lm.token_logprobs([1], [500]), ValueError, "candidates is out of range"),
        (lambda lm: lm.score([1], [2, -1]), ValueError, "continuation is out of range"),
        (lambda lm: lm.score([1, 1], [2] * lm.max_context_length), ValueError, "max_context"),
        (lambda lm: lm.batch_score([([1], [2], [3])]), TypeError, "pair"),
        (lambda lm: lm.sample_next([1], [500]), ValueError, "allowed is out of range"),
        (lambda lm: lm.sample_next([1], [True] * 499), ValueError, "one entry per token, 500"),
        (lambda lm: lm.sample_next([1], [True, 3]), TypeError, "not both"),
        (lambda lm: lm.sample_next([1], torch.zeros(500)), TypeError, "float"),
        (lambda lm: lm.sample_next([1], None, -1), ValueError, "temperature"),
        (lambda lm: lm.sample_next([1], None, math.nan), ValueError, "temperature"),
        (lambda lm: lm.sample_next([1], None, "hot"), TypeError, "temperature"),
        (lambda lm: lm.sample_next([1], seed=1.5), TypeError, "seed"),
        (lambda lm: lm.sample([1], -1, []), ValueError, "max_tokens"),
        (lambda lm: lm.sample([1], 1, 0.5), TypeError, "eos_token_ids"),
        (lambda lm: lm.batch_sample("text", 1, []), TypeError, "batch"),
    ],
)
async def test_bad_argument_fails_its_caller_alone(lm, oracle, rng, call, error, message):
    good = tokens(rng, 4)
    neighbour = asyncio.create_task(lm.next_token_logprobs(good))
    await asyncio.sleep(0)
    with pytest.raises(error, match=message):
        await call(lm)
    assert_close(await neighbour, oracle.row(good))
