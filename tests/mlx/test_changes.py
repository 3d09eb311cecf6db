"""Rows and KV follow a change to an MLX model, with no call of `clear_cache()`."""

import mlx.core as mx
import mlx_lm
import pytest
from mlx import nn, optimizers
from mlx.utils import tree_flatten, tree_map
from mlx_lm.models import llama

from genlm.backend.llm import AsyncMlxLM

from ..support import assert_close, counted, tokens
from ..support.mlx import assert_plain
from ..support.models import strategy_of, tokenizer
from ..support.probes import wrapped


def test_each_kind_of_change(tiny_model, rng):
    def step():
        ids = mx.array([context])
        loss = nn.value_and_grad(model, lambda: model(ids).square().mean())
        optimizers.SGD(0.5).update(model, loss()[1])

    def set_row():
        model.model.embed_tokens.weight[context[0]] = 1

    def scaled():
        return tree_map(lambda weight: 0.8 * weight, model.parameters())

    model, context = mlx_lm.load(tiny_model)[0], tokens(rng, 9)
    with AsyncMlxLM(model, tokenizer()) as lm:
        for change in (
            step,
            set_row,
            lambda: model.update(scaled()),
            lambda: model.load_weights(tree_flatten(scaled())),
            lambda: setattr(model.model.norm, "eps", 10.0),
            lambda: nn.quantize(model, bits=2),
        ):
            before = lm.next_token_logprobs_sync(context)
            change()
            contexts = [context, [*context, 1]]
            rows = lm.batch_next_token_logprobs_sync(contexts)
            assert_plain(rows, contexts, model)
            assert (rows[0] - before).abs().max() > 0.005
        with counted(lm) as used:
            mx.eval(model.train()(mx.array([context])))
            assert_close(lm.next_token_logprobs_sync(context), rows[0])
        assert used.cache_hits == 1


PATCHES = {
    "decoding": lambda x: x + 1 if x.shape[1] == 1 else x,
    "after the prompt": lambda x: mx.concatenate([x[:, :200], x[:, 200:] + 1], 1),
    "position-wise": lambda x: x + 1,
}


@pytest.mark.filterwarnings("ignore:this model takes the slower")
@pytest.mark.parametrize("name", PATCHES)
def test_a_patch_makes_no_row_depend_on_its_step(name, tiny_model, rng):
    model, prompt = mlx_lm.load(tiny_model)[0], tokens(rng, 200)
    for batches in [[tokens(rng, 30) for _ in range(8)]], [[prompt], [[*prompt, 7]]]:
        with wrapped(llama.MLP, "__call__", PATCHES[name]), AsyncMlxLM(model, tokenizer()) as lm:
            for contexts in batches:
                assert_plain(lm.batch_next_token_logprobs_sync(contexts), contexts, model)
            assert strategy_of(lm).name == "packed" or name != "position-wise"
