"""Samplers that go on from the tokens they draw, which a vLLM engine can run ahead of."""

from . import assert_close, counted, tokens
from .internals import audit, overlapping
from .traffic import run_traffic


async def draw_step(lm, oracle, rng, contexts, **options):
    """Draw under a new mask, check the draws, and return each context with its token."""
    allowed = sorted(set(tokens(rng, 40)))
    draws = await lm.batch_sample_next(contexts, allowed=allowed, **options)
    for drawn, context in zip(draws, contexts, strict=True):
        row = oracle.row(context)
        assert drawn.token_id in allowed
        assert_close(drawn.model_logprob, row[drawn.token_id], oracle.tolerance)
        assert_close(drawn.log_mass, row[allowed].logsumexp(0), oracle.tolerance)
    return [[*context, drawn.token_id] for context, drawn in zip(contexts, draws, strict=True)]


async def run_smc(lm, oracle, rng, size, steps, length=29, **options):
    """Particles that start as one, and are resampled at every other step. Returns the last ones."""
    contexts = [tokens(rng, length)] * size
    for step in range(steps):
        contexts = await draw_step(lm, oracle, rng, contexts, seed=rng.getrandbits(32), **options)
        contexts = rng.choices(contexts, k=size) if step % 2 else contexts
    return contexts


async def run_overlapped_traffic(lm, oracles, rng, rounds, size, **options):
    """SMC past the end of a block, and then mixed traffic, with overlap forced on."""
    name, oracle = list(oracles.items())[-1]
    with overlapping(lm):
        with counted(lm) as used:
            await run_smc(lm, oracle, rng, 3, 5, lora_name=name)
        assert used.guesses - used.guesses_wasted >= 2
        await run_traffic(lm, oracles, rng, rounds, size, **options)
        audit(lm)
