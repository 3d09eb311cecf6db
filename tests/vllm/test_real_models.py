"""Whole rows against `ReferenceVirtualLM` and a plain transformers forward pass."""

import weakref

import numpy as np
import psutil
import pytest
import torch

from genlm.backend import AsyncVirtualLM
from genlm.backend.llm import ModelClosedError, ReferenceVirtualLM

from ..support import (
    GPT2,
    PYTHIA,
    Oracle,
    assert_close,
    assert_rows,
    counted,
    load_plain,
    pinned,
    save_tiny_model,
    tokens,
)
from ..support.backends import on_vllm
from ..support.engines import alive, engine_processes, start
from ..support.internals import engine_of, queue_of

TEXT = "Sequential Monte Carlo keeps a population of candidates, and at each step " * 3


async def assert_agree_on_every_column(lm, name, prompt):
    batches = [[prompt], [[*prompt, 262], [*prompt, 13]], [[*prompt, 13, 5], prompt[:20], [0]]]
    rows = torch.cat([await lm.batch_next_token_logprobs(batch) for batch in batches])
    contexts = [context for batch in batches for context in batch]
    assert_rows(rows, contexts, Oracle(load_plain(name), len(lm.byte_vocab)))

    reference = ReferenceVirtualLM.from_name(name)
    try:
        expected = await reference.batch_next_token_logprobs(contexts)
        assert expected.dtype == np.float32
        assert reference.byte_vocab == lm.byte_vocab
        assert_close(rows, expected)
        assert_close(await reference.next_token_logprobs(prompt), rows[0])
        assert_close(reference.next_token_logprobs_sync(prompt), rows[0])
    finally:
        reference.cleanup()
    with pytest.raises(ModelClosedError):
        reference.next_token_logprobs_sync(prompt)


@on_vllm
async def test_a_llama(lm, tiny_model, rng):
    await assert_agree_on_every_column(lm, tiny_model, tokens(rng, 45))


@pytest.mark.slow
async def test_gpt2_with_no_options_and_its_memory_is_returned(rng):
    with AsyncVirtualLM.from_name(pinned(GPT2)) as lm:
        assert lm.token_exact_kv
        await assert_agree_on_every_column(lm, pinned(GPT2), lm.tokenizer.encode(TEXT))

        context = tokens(rng, 900)
        lm.cache_kv(context)
        pairs = [(context, tokens(rng, 10)) for _ in range(8)]
        with counted(lm) as used:
            scores = await lm.batch_score(pairs)
        assert used.tokens_computed == 80
        assert_close(scores[-1], Oracle(load_plain(pinned(GPT2)), 50257).score(*pairs[-1]))

        await lm.batch_next_token_logprobs([context[:n] for n in range(700, 900)])
        processes, mapping = engine_processes(lm), engine_of(lm).shared.path
        buffer = weakref.ref(engine_of(lm).shared.rows.base)
        assert next(iter(queue_of(lm).cache._rows.values())).base is buffer()
    assert not alive(processes)
    assert buffer() is None
    assert not any(mapping in area.path for area in psutil.Process().memory_maps())


@pytest.mark.slow
async def test_bfloat16_rows_are_float32_and_normalised_without_padding():
    with AsyncVirtualLM.from_name(pinned(PYTHIA), {"dtype": "bfloat16"}) as lm:
        prompt = lm.tokenizer.encode(TEXT)
        rows = await lm.batch_next_token_logprobs([prompt, prompt[:3]])
        assert (rows.shape, rows.dtype) == ((2, 50277), torch.float32)
        assert_close(rows.double().logsumexp(1), torch.zeros(2).double(), 3e-4)
        with pytest.raises(ValueError, match="out of range"):
            await lm.next_token_logprobs([50277])


async def test_bfloat16_rows_are_far_nearer_their_own_tail_than_a_wrong_one(tmp_path, rng):
    """On a tiny model: pythia-70m's own rounding in bfloat16 is as large as a wrong token."""
    model = save_tiny_model(tmp_path)
    oracle = Oracle(load_plain(model))
    with start(model, {"dtype": "bfloat16"}) as lm:
        assert lm.token_exact_kv
        block = tokens(rng, 32)
        contexts = [block + tokens(rng, 3) for _ in range(4)]
        await lm.batch_next_token_logprobs(contexts)
        for _ in range(3):  # forks inside a block, all of which end in the same token
            parents = rng.sample(contexts, 4)
            contexts = [[*parent, token] for parent in parents for token in tokens(rng, 2)]
            await lm.batch_next_token_logprobs(contexts)
            contexts = [[*context, 7] for context in contexts]
            with counted(lm) as used:
                rows = await lm.batch_next_token_logprobs(contexts)
            assert used.tokens_computed == 8
            right = torch.stack([oracle.row(context) for context in contexts])
            distances = (rows[:, None] - right).abs().mean(-1)  # [row, tail]
            wrong = distances.masked_fill(torch.eye(8, dtype=torch.bool), torch.inf).amin(1)
            assert (distances.diagonal() < wrong / 2).all()
            assert distances.diagonal().max() < 0.05
