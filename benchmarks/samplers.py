"""Ways to estimate a model's distribution over the texts of a pattern. All share one engine."""

import contextlib
import gc
from collections import Counter

from genlm.control import AWRS, BoolFSA, PromptedLLM, eager_token_sampler

from genlm.backend import Grammar, load_model_by_name
from genlm.backend.control import GrammarSampler

from .constrained import MAX_TOKENS
from .models import SMOLLM, download_smollm, located, options

SMC, MASKING = "`lm.smc`", "Masking, no weights"
WITH_OURS, THEIR_OWN = "control, `GrammarSampler`", ("control, eager", "control, AWRS")


@contextlib.asynccontextmanager
async def loaded(model, args):
    """A model, and its folder."""
    with located(download_smollm() if model == SMOLLM else model) as path:
        async with load_model_by_name(path, args.backend, options(args.backend, args.dtype)) as lm:
            yield lm, path


@contextlib.asynccontextmanager
async def samplers(lm, pattern):
    """Warmed-up async functions from a prompt and a number of particles to a posterior."""
    grammar, automaton, llm = Grammar.regex(pattern), BoolFSA.from_regex(pattern), PromptedLLM(lm)

    async def smc(prompt, particles):
        return (
            await lm.smc(prompt, MAX_TOKENS, particles, grammar=grammar, stop_ids=ends)
        ).probabilities

    async def masking(prompt, particles):
        made = await lm.batch_generate(
            [prompt] * particles, MAX_TOKENS, grammar=grammar, stop_ids=ends
        )
        return {text: n / particles for text, n in Counter(each.text for each in made).items()}

    def control(sampler):
        async def run(prompt, particles):
            llm.prompt_ids = prompt
            sequences = await sampler.smc(
                particles, 0.5, MAX_TOKENS, resampling_method="systematic"
            )
            return {text: share for text, share in sequences.decoded_posterior.items() if share}

        return run

    ends = llm.token_maps.eos_idxs
    eager = eager_token_sampler(llm, automaton)
    rejecting = AWRS(llm, automaton.coerce(llm, f=b"".join), seed=0)
    found = {SMC: smc, WITH_OURS: control(GrammarSampler(llm, grammar))}
    found |= dict(zip(THEIR_OWN, map(control, [eager, rejecting]), strict=True))
    found[MASKING] = masking
    for run in found.values():
        await run(ends, 2)
    gc.freeze()  # or a full collection adds a fraction of a second to some runs
    try:
        yield found
    finally:
        await eager.cleanup()
