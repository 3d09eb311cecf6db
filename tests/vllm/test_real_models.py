"""Published models against `ReferenceVirtualLM` and a plain transformers forward pass."""

import numpy as np
import pytest
import torch

from genlm.backend import AsyncVirtualLM
from genlm.backend.llm import ModelClosedError, ReferenceVirtualLM

from ..support import Oracle, assert_close, assert_rows, counted, load_plain, tokens

TEXT = "Sequential Monte Carlo keeps a population of candidates, and at each step " * 3


@pytest.mark.parametrize("name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M"])
async def test_float32_rows_agree_on_every_column(name, rng):
    with AsyncVirtualLM.from_name(name) as lm:
        assert lm.token_exact_kv
        oracle = Oracle(load_plain(name), len(lm.byte_vocab))
        prompt = lm.tokenizer.encode(TEXT)
        waves = [[prompt], [[*prompt, 262], [*prompt, 13]], [[*prompt, 13, 5], prompt[:20], [0]]]
        rows = torch.cat([await lm.batch_next_token_logprobs(wave) for wave in waves])
        vocabulary = lm.byte_vocab

        context = tokens(rng, 900)
        lm.cache_kv(context)
        pairs = [(context, tokens(rng, 10)) for _ in range(8)]
        with counted(lm) as used:
            scores = await lm.batch_score(pairs)
        assert used.tokens_computed == 80
        assert_close(scores[-1], oracle.score(*pairs[-1]))
    contexts = [context for wave in waves for context in wave]
    assert_rows(rows, contexts, oracle)

    reference = ReferenceVirtualLM.from_name(name)
    try:
        expected = await reference.batch_next_token_logprobs(contexts)
        assert expected.dtype == np.float32
        assert reference.byte_vocab == vocabulary
        assert_close(rows, expected)
        assert_close(await reference.next_token_logprobs(prompt), rows[0])
        assert_close(reference.next_token_logprobs_sync(prompt), rows[0])
    finally:
        reference.cleanup()
    with pytest.raises(ModelClosedError):
        reference.next_token_logprobs_sync(prompt)


async def test_bfloat16_rows_are_float32_and_normalised_without_padding():
    with AsyncVirtualLM.from_name("EleutherAI/pythia-70m", {"dtype": "bfloat16"}) as lm:
        prompt = lm.tokenizer.encode(TEXT)
        rows = await lm.batch_next_token_logprobs([prompt, prompt[:3]])
        assert (rows.shape, rows.dtype) == ((2, 50277), torch.float32)
        assert_close(rows.double().logsumexp(1), torch.zeros(2).double(), 1e-5)
        with pytest.raises(ValueError, match="out of range"):
            await lm.next_token_logprobs([50277])
