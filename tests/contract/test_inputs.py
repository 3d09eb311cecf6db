"""Soft prompts in every call, and how their ids end. Images share all of that."""

import asyncio

import llamppl
import numpy as np
import pytest
import torch
from genlm.control import AWRS, BoolFSA, PromptedLLM

from genlm.backend import for_llamppl
from genlm.backend.control import GrammarSampler
from genlm.backend.llm import Grammar

from ..support import assert_close, tokens
from ..support.input_traffic import SoftOracle
from ..support.internals import audit
from ..support.vision import picture

with_inputs = pytest.mark.parametrize("backend", ["hf", "remote", "vllm"])
NOT_HELD = "that was removed, or is another model's"


@pytest.fixture
def soft(tiny_oracle):
    return SoftOracle(tiny_oracle.model)


@pytest.fixture
def prompt(lm, soft, rng):
    """Its soft prompt spans the end of the first 128 tokens."""
    ids = [*tokens(rng, 125), *soft.add(lm, 6, rng.getrandbits(32)), 7]
    yield ids
    audit(lm)


@pytest.mark.parametrize("backend", ["custom", "llama_cpp", "mlx", "mock"])
def test_other_backends_refuse(lm):
    with pytest.raises(ValueError, match="reads only text"):
        lm.add_embeddings(torch.zeros(2, 64))
    with pytest.raises(ValueError, match="reads only text"):
        lm.add_images("<image>", [picture(0)])
    with pytest.raises(ValueError, match="only in a context or prompt of the model that gave it"):
        lm.next_token_logprobs_sync([1, 1 << 25])


@with_inputs
async def test_every_call_reads_a_soft_prompt(lm, soft, prompt):
    row, tail = soft.row(prompt), [3, 4, 5]
    for given in prompt, tuple(prompt), np.array(prompt), torch.tensor(prompt, dtype=torch.int32):
        assert_close(await lm.next_token_logprobs(given), row)
    assert_close(await lm.token_logprobs(prompt, tail), row[tail])
    assert_close((await lm.top_logprobs(prompt, 3)).logprobs, row.topk(3).values)
    assert_close(await lm.hidden_state(prompt), soft.hidden(prompt))
    analysis = await lm.analyze(prompt[:-1], tail)
    assert_close(analysis.logprobs, soft.score(prompt[:-1], tail))
    drawn = await lm.sample_next(prompt)
    assert_close(drawn.logprob, row[drawn.token_id].item())
    options = {"grammar": Grammar.regex("[a-z]{9} [a-z]{9}"), "seed": 0}
    whole = await lm.generate(prompt[:-1], 4, **options)
    assert_close(whole.logprobs, soft.score(prompt[:-1], whole.token_ids))
    rest = lm.stream(prompt[:-1], 3, so_far=whole.token_ids[:1], **options)
    assert_close([step.logprob async for step in rest], whole.logprobs[1:])
    padded = [1] * 100 + prompt + [2] * 88  # the second window starts inside the soft prompt
    strided = await lm.score(padded, tail, stride=227)
    assert_close(strided[1:], soft.score(padded[227:] + tail[:1], tail[1:]))


@with_inputs
async def test_an_input_is_no_text(lm, soft, prompt):
    own = prompt[-2]
    for call in [
        lm.score([1], [2, own]),
        lm.analyze([1], [own]),
        lm.token_logprobs([1], [own]),
        lm.sample_next([1], allowed=[own]),
        lm.generate([1], 1, so_far=[own]),
        lm.generate([1], 1, stop_ids=own),
    ]:
        with pytest.raises(ValueError, match="has no probability and no text"):
            await call
    for wrong in 500, (1 << 24) - 1:
        for context in [*prompt, wrong], [wrong, *prompt], [wrong]:
            with pytest.raises(ValueError, match=f"{wrong} in the context is out of range"):
                await lm.next_token_logprobs(context)
    with pytest.raises(ValueError, match=NOT_HELD):
        await lm.next_token_logprobs([*prompt, own + 1])


@with_inputs
async def test_removed_ids_are_refused_though_their_rows_were_cached(lm, soft, prompt):
    contexts = [prompt, prompt[100:], [*prompt, *[5] * 130], np.array([*prompt, *[6] * 130])]
    for _ in range(3):
        await lm.batch_next_token_logprobs(contexts)
    vectors = torch.stack([soft.vectors[token] for token in prompt[125:-1]])
    assert lm.add_embeddings(vectors) == prompt[125:-1]
    lm.remove_inputs(prompt)
    assert_close(await lm.next_token_logprobs(prompt), soft.row(prompt))
    lm.remove_inputs(prompt[126:127])
    for context in contexts:
        with pytest.raises(ValueError, match=NOT_HELD):
            await lm.next_token_logprobs(context)
    with pytest.raises(ValueError, match=NOT_HELD):
        lm.remove_inputs(prompt)
    assert not set(lm.add_embeddings(vectors)) & set(prompt)


@with_inputs
async def test_calls_already_made_outlast_a_removal(lm, soft, prompt):
    prompt, rounds = prompt[120:], []

    def remove_and_forget(particles):
        if not rounds:
            lm.remove_inputs(prompt)
        rounds.append(lm.clear_cache())
        return [0.0] * len(particles)

    stream = lm.stream(prompt, 2, stop_ids=[])
    options = {"potential": remove_and_forget, "every": 1, "stop_ids": [], "resample_below": 0}
    posterior = await lm.smc(prompt, 3, 2, power=2, temperature=1, **options)
    masses = [soft.score(prompt, list(each.token_ids)).sum() for each in posterior.particles]
    assert_close(posterior.log_evidence, torch.stack(masses).exp().mean().log().item())
    steps = [step async for step in stream]
    assert_close([s.logprob for s in steps], soft.score(prompt, [s.token_id for s in steps]))
    with pytest.raises(ValueError, match=NOT_HELD):
        await lm.next_token_logprobs(prompt)


@with_inputs
async def test_tasks_that_share_an_input_do_not_disturb_each_other(lm, soft):
    async def task(length):
        context = [*soft.add(lm, 3), 1]
        try:
            for _ in range(length):
                context.append((await lm.sample_next(context)).token_id)
        finally:
            lm.remove_inputs(context)
        return context[0]

    assert len(set(await asyncio.gather(task(1), task(3)))) == 1


@with_inputs
async def test_a_draft_must_hold_the_inputs_too(lm, shared, soft, prompt):
    with pytest.raises(ValueError, match="the draft cannot read the prompt"):
        await lm.smc(prompt, 2, 2, draft=shared("custom"))
    assert_close((await lm.smc(prompt, 2, 2, draft=lm)).log_evidence, 0.0)


@pytest.mark.filterwarnings("ignore:Common vocabulary")
@pytest.mark.parametrize("backend", ["hf"])
async def test_genlm_control_and_llamppl_take_the_ids(lm, soft, prompt):
    llm = PromptedLLM(lm, prompt_ids=prompt)
    text = llm.tokenize(" the rain")
    expected = soft.score(prompt, llm.encode_tokens(text)).sum()
    assert_close(float(await llm.log_probability(text)), expected)
    narrow = BoolFSA.from_regex("at").coerce(llm, f=b"".join)  # their warning shows the prompt
    for sampler in AWRS(llm, narrow, seed=0), GrammarSampler(llm, Grammar.regex("at")):
        assert set((await sampler.smc(2, 0.5, max_tokens=4)).decoded_posterior) == {"at"}

    context = llamppl.LMContext(for_llamppl(lm), prompt)
    token, _ = await context.next_token().sample()
    assert context.tokens == [*prompt, token.token_id]
    assert_close(np.float32(context.next_token_logprobs), soft.row(context.tokens))
    await context.next_token().log_prob(text[0].token_id)
    assert str(context).endswith(text[0].decode())
