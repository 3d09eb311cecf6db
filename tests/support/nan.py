"""A model with one token whose embedding is NaN, and what every backend must make of it."""

import asyncio

import pytest
import torch

from genlm.backend.llm import NonFiniteError

from . import (
    WIDTH,
    Oracle,
    assert_close,
    assert_rows,
    counted,
    load_plain,
    make_tokenizer,
    save_tiny_model,
    tokens,
)
from .internals import audit

BAD = WIDTH  # one past the ids that `tokens` draws


def save_model(path, broken=BAD, **config):
    model = load_plain(save_tiny_model(path, **config))
    model.get_input_embeddings().weight.data[broken] = torch.nan
    model.get_output_embeddings().weight.data[broken] = 0  # so that greedy draws avoid it
    model.save_pretrained(path)
    make_tokenizer(WIDTH + 1).save_pretrained(path)
    return str(path)


def oracle(path):
    return Oracle(load_plain(path), WIDTH + 1)


async def every_kind_of_query_raises(lm, oracle, rng):
    context = [*tokens(rng, 3), BAD, *tokens(rng, 2)]
    calls = [
        lm.next_token_logprobs(context),
        lm.batch_next_token_logprobs([context[:2], context]),
        lm.score(context[:2], context[2:]),
        lm.top_logprobs(context, 2),
        lm.token_logprobs(context, [1]),
        lm.sample_next(context, [20, 30]),
        lm.sample_next(context, temperature=0),
        lm.sample(context, 3, []),
    ]
    for outcome in await asyncio.gather(*calls, return_exceptions=True):
        assert isinstance(outcome, NonFiniteError)
        assert "broken adapter" in str(outcome)
    with counted(lm) as used, pytest.raises(NonFiniteError):
        lm.next_token_logprobs_sync(context)
    assert used.cache_hits == 0
    audit(lm)


async def neighbours_and_later_queries_stay_exact(lm, oracle, rng):
    for length in (6, 33, 70):
        prefix = tokens(rng, length)
        clean = [prefix, prefix[:-2], [*prefix, 1], tokens(rng, 4)]
        bad = [[*prefix, BAD], [*prefix, BAD, *tokens(rng, 40)]]
        rows = await asyncio.gather(
            *map(lm.next_token_logprobs, bad + clean), return_exceptions=True
        )
        assert [type(row) for row in rows[:2]] == [NonFiniteError] * 2
        assert_rows(rows[2:], clean, oracle)
        pair = prefix, [3, BAD]  # the last token is scored, and not read
        assert_close(await lm.score(*pair), oracle.score(*pair))

    # These take over every block that held NaN, and none needs a second try.
    lm.clear_cache()
    later = [[n, *tokens(rng, 2)] for n in range(30)]
    with counted(lm) as used:
        assert_rows(await lm.batch_next_token_logprobs(later), later, oracle)
    assert used.tokens_computed == 90
    audit(lm)


CHECKS = [every_kind_of_query_raises, neighbours_and_later_queries_stay_exact]
