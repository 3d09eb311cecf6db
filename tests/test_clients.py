"""genlm-control, llamppl and genlm-bytes, unchanged, on our backends."""

import json
import re

import llamppl
import numpy as np
import pytest
from genlm.bytes import BeamParams, ByteBeamState
from genlm.control import AWRS, BoolFSA, JsonSchema, PromptedLLM, eager_token_sampler

from genlm.backend import for_llamppl, load_model_by_name

from .support import (
    COMMITS,
    GPT2,
    Oracle,
    assert_close,
    counted,
    load_plain,
    make_tokenizer,
    pinned,
)


@pytest.fixture(scope="module", params=["vllm", "hf"])
def prompted(request):
    """Loaded by the client itself, with the options that its own tests pass."""
    revision = {"revision": COMMITS[GPT2]}
    options = {
        "vllm": {"engine_opts": {"dtype": "float", "kv_cache_memory_bytes": 1 << 29, **revision}},
        "hf": {"hf_opts": {"torch_dtype": "float", **revision}},
    }
    llm = PromptedLLM.from_name(GPT2, backend=request.param, **options[request.param])
    yield llm
    llm.model.cleanup()


@pytest.fixture(scope="module")
def gpt2():
    return Oracle(load_plain(pinned(GPT2)), 50257)


@pytest.fixture(autouse=True)
def seeded():
    np.random.seed(0)


@pytest.mark.parametrize("by_trie", [False, True])
async def test_control_regex(prompted, by_trie):
    pattern = r" (yes|no), (café|🔥)\."
    prompted.set_prompt_from_str("The answer is")
    regex = BoolFSA.from_regex(pattern)
    if by_trie:
        sampler = eager_token_sampler(prompted, regex)
    else:
        sampler = AWRS(prompted, regex.coerce(prompted, f=b"".join), seed=0)
    with counted(prompted.model) as used:
        sequences = await sampler.smc(n_particles=4, ess_threshold=0.5, max_tokens=16)
    await sampler.cleanup()
    assert sequences.decoded_posterior
    assert all(re.fullmatch(pattern, text) for text in sequences.decoded_posterior)
    assert used.forward_steps <= 16


async def test_control_json(prompted):
    """The client's parser has dead ends, such as a leading space; the prompt steers past them."""
    schema = {"type": "array", "items": {"type": "boolean"}}
    prompted.set_prompt_from_str("json[true, false]<|endoftext|>" * 6 + "json")
    sampler = AWRS(prompted, JsonSchema(schema).coerce(prompted, f=b"".join), seed=0)
    sequences = await sampler.smc(n_particles=4, ess_threshold=0.5, max_tokens=12)
    assert sequences.decoded_posterior
    for text in sequences.decoded_posterior:
        assert {type(item) for item in json.loads(text)} == {bool}


async def test_control_scores_a_sequence_in_one_step(prompted, gpt2):
    prompted.set_prompt_from_str("Once upon")
    sequence = prompted.tokenize(" a time there was a very small dragon")
    with counted(prompted.model) as used:
        actual = await prompted.log_probability(sequence)
    assert used.forward_steps == 1
    expected = gpt2.score(prompted.prompt_ids, [token.token_id for token in sequence]).sum()
    assert_close(float(actual), expected)


class Lipogram(llamppl.Model):
    def __init__(self, lm, forbidden):
        super().__init__()
        self.context = llamppl.LMContext(lm, "The weather today is")
        self.forbidden = forbidden
        self.drawn = []

    async def step(self):
        await self.observe(self.context.mask_dist(self.forbidden), False)
        self.drawn.append((await self.sample(self.context.next_token())).token_id)
        if len(self.drawn) == 5:
            self.finish()

    def immutable_properties(self):
        return {"forbidden"}


async def test_llamppl_with_masks_and_resampling(prompted, gpt2):
    lm = llamppl.CachedCausalLM(prompted.model)
    lm.cache_kv(lm.tokenizer.encode("The weather today is"))
    forbidden = {i for i, text in enumerate(lm.str_vocab) if "e" in text}
    with counted(prompted.model) as used:
        particles = await llamppl.smc_standard(Lipogram(lm, forbidden), 6, ess_threshold=1.0)
    assert used.forward_steps <= 6
    for particle in particles:
        assert len(particle.drawn) == 5
        assert not forbidden & set(particle.drawn)
        assert np.isfinite(particle.weight)
    context = particles[0].context
    assert_close(np.float32(context.next_token_logprobs), gpt2.row(context.tokens))

    lm.reset_async_queries()
    for clear, hits, computed in ((lm.clear_kv_cache, 1, 0), (lm.clear_cache, 0, 9)):
        clear()
        with counted(prompted.model) as used:
            row = await prompted.model.next_token_logprobs(context.tokens)
        assert (used.cache_hits, used.tokens_computed) == (hits, computed)
        assert_close(row, gpt2.row(context.tokens))


async def test_llamppl_takes_any_model(lm, oracle):
    wrapped = for_llamppl(lm)
    wrapped.cache_kv(lm.tokenizer.encode("The weather today is"))
    forbidden = {i for i, text in enumerate(lm.str_vocab) if "e" in text}
    particles = await llamppl.smc_standard(Lipogram(wrapped, forbidden), 6, ess_threshold=1.0)
    for particle in particles:
        assert len(particle.drawn) == 5 and not forbidden & set(particle.drawn)
        context = particle.context
        assert_close(np.float32(context.next_token_logprobs), oracle.row(context.tokens))
    wrapped.reset_async_queries()
    wrapped.clear_kv_cache()
    wrapped.clear_cache()
    with counted(lm) as used:
        await wrapped.next_token_logprobs(context.tokens)
    assert (used.forward_steps, used.tokens_reused) == (1, 0)


async def test_each_client_loads_a_gguf_file_on_transformers(tiny_model, tiny_oracle):
    file = f"{tiny_model}/model.gguf"
    control = PromptedLLM.from_name(file, backend="hf")
    ppl = llamppl.CachedCausalLM.from_pretrained(file, backend="hf")
    with control.model, ppl.model, load_model_by_name(file, backend="hf") as lm:
        control.set_prompt_from_str("the")
        sequence = control.tokenize(" rain in the hills")
        ids = [token.token_id for token in sequence]
        assert ids == make_tokenizer().encode(" rain in the hills")
        expected = tiny_oracle.score(control.prompt_ids, ids).sum()
        assert_close(float(await control.log_probability(sequence)), expected)
        context = llamppl.LMContext(ppl, "the rain")
        assert_close(np.float32(context.next_token_logprobs), tiny_oracle.row(context.tokens))
        beam = await ByteBeamState.initial(lm, BeamParams(K=3))
        try:
            starts = [i for i, token in enumerate(lm.byte_vocab) if token.startswith(b"e")]
            expected = tiny_oracle.row([0])[starts].logsumexp(0)
            assert_close(float((await beam.logp_next())[ord("e")]), expected)
        finally:
            await beam.cleanup()


async def test_byte_beam(prompted):
    beam = await ByteBeamState.initial(prompted.model, BeamParams(K=3, prune_threshold=0.05))
    try:
        beam = await beam.prefill(b"The United States of Americ")
        assert (await beam.logp_next())[ord("a")] > np.log(0.9)
    finally:
        await beam.cleanup()
