"""Rows follow the values that a patch reads from outside an MLX model."""

import mlx.core as mx
import mlx_lm
from mlx_lm.models import llama

from genlm.backend.llm import AsyncMlxLM

from ..support import counted, tokens
from ..support.mlx import assert_plain
from ..support.models import tokenizer
from ..support.probes import wrapped


def test_a_sweep(tiny_model, rng):
    def steer(x):
        seen["last"] = x
        return x + scale * vector

    model, context = mlx_lm.load(tiny_model)[0], tokens(rng, 9)
    seen, scale, vector = {}, 0, mx.linspace(-1, 1, model.args.hidden_size)
    with wrapped(llama.MLP, "__call__", steer), AsyncMlxLM(model, tokenizer()) as lm:
        for scale in 0, 1:  # noqa: B007
            assert_plain([lm.next_token_logprobs_sync(context)], [context], model)
        vector[:9] = 3
        assert_plain([lm.next_token_logprobs_sync(context)], [context], model)
        with counted(lm) as used:
            lm.next_token_logprobs_sync(context)
        assert used.cache_hits == 1
