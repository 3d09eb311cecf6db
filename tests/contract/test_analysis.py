"""`analyze` and hidden states."""

import asyncio

import pytest
import torch

from ..support import assert_close, counted, save_adapter, tokens
from ..support.backends import with_kv, with_weights

with_hidden_states = pytest.mark.parametrize("backend", ["hf", "llama_cpp", "mlx", "vllm"])


@torch.no_grad()
def hidden(oracle, context):
    return oracle.model(torch.tensor([context]), output_hidden_states=True).hidden_states[-1][0, -1]


@pytest.mark.equivalence
async def test_analysis(lm, oracle, rng):
    context, tail = tokens(rng, 30), tokens(rng, 7)
    tail[0] = int(oracle.row(context).argmax())
    rows = oracle.rows(context + tail[:-1])[29:]
    wide, (plain, empty) = await asyncio.gather(
        lm.analyze(context, tail, top_k=3), lm.batch_analyze([(context, tail), (context, [])])
    )
    for analysis in (wide, plain):
        assert_close(analysis.logprobs, rows[range(7), tail])
        assert_close(analysis.entropy, torch.special.entr(rows.exp()).sum(1))
        # Tokens that tie to within rounding may come in either order.
        fewest, most = ((rows > analysis.logprobs[:, None] + e).sum(1) for e in (1e-4, -1e-4))
        assert ((fewest <= analysis.rank) & (analysis.rank < most)).all()
        assert (analysis.rank.dtype, analysis.rank[0]) == (torch.int64, 0)
    assert_close(wide.top_logprobs, rows.topk(3).values)
    assert_close(wide.top_logprobs, rows.gather(1, wide.top_ids))
    assert (plain.top_ids.shape, empty.top_ids.shape, empty.rank.shape) == ((7, 0), (0, 0), (0,))
    with pytest.raises(ValueError, match="top_k must be at most"):
        lm.analyze_sync(context, tail, top_k=501)


@with_kv
async def test_an_analysis_reuses_its_context_and_takes_one_pass(lm, rng):
    context = tokens(rng, 100)
    lm.cache_kv(context)
    with counted(lm) as used:
        await lm.batch_analyze([(context, [n, *tokens(rng, 9)]) for n in range(8)], top_k=2)
    assert used.forward_steps == 1
    assert used.tokens_computed <= 80


@with_hidden_states
@pytest.mark.equivalence
@pytest.mark.usefixtures("no_guesses")
async def test_hidden_states_are_transformers_and_cost_no_further_token(lm, oracle, rng):
    context = tokens(rng, 40)
    contexts = [context, context[:-1], tokens(rng, 3), context[:-2]]
    states = await lm.batch_hidden_state(contexts)
    assert_close(states, torch.stack([hidden(oracle, each) for each in contexts]))
    context = [*context, 1]
    with counted(lm) as used:
        state, *_ = await asyncio.gather(
            lm.hidden_state(context), lm.next_token_logprobs(context), lm.sample_next(context)
        )
    assert (used.forward_steps, used.tokens_computed) == (1, 1)
    assert_close(state, hidden(oracle, context))
    assert lm.batch_hidden_state_sync([]).shape == (0, 64)


@with_weights
def test_hidden_states_follow_an_adapter(lm, tiny_model, tmp_path, rng):
    adapted, context = save_adapter(tiny_model, tmp_path, seed=3), tokens(rng, 9)
    lm.add_new_lora(tmp_path, "hidden")
    assert_close(lm.hidden_state_sync(context, "hidden"), hidden(adapted, context))
    lm.remove_lora("hidden")


def test_the_mock_has_no_hidden_states_and_no_weights(shared):
    with pytest.raises(ValueError, match="no hidden states"):
        shared("mock").hidden_state_sync([1])
    with pytest.raises(ValueError, match="no weights"):
        shared("mock").update_weights({"weight": torch.zeros(1)})
