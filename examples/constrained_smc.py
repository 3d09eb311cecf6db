"""Sequential Monte Carlo by hand: continue a text without the letter "e".

`lm.smc(prompt, 12, allowed=allowed)` does this in one call. Start here for a sampler of your own.

Usage: python examples/constrained_smc.py [BACKEND]
"""

import asyncio
import sys

import torch

from genlm.backend import load_model_by_name


async def smc(lm, prompt, allowed, particles=16, steps=12):
    """Returns the continuations and their normalised weights."""
    contexts = [prompt] * particles
    log_weights = torch.zeros(particles)
    for _ in range(steps):
        draws = await asyncio.gather(*[lm.sample_next(context, allowed) for context in contexts])
        # A particle with nothing left to draw gets weight zero, and dies at the next resampling.
        contexts = [
            context if draw.token_id is None else [*context, draw.token_id]
            for context, draw in zip(contexts, draws, strict=True)
        ]
        log_weights += torch.tensor([draw.log_weight for draw in draws])
        weights = log_weights.softmax(0)
        if 1 / weights.square().sum() < particles / 2:  # the effective sample size
            contexts = [contexts[i] for i in weights.multinomial(particles, replacement=True)]
            log_weights.zero_()
    return [context[len(prompt) :] for context in contexts], log_weights.softmax(0)


async def main(backend=None):
    async with load_model_by_name("openai-community/gpt2", backend) as lm:
        allowed = torch.tensor([t.isascii() and not set(t) & set("eE\n") for t in lm.str_vocab])
        prompt = lm.tokenizer.encode("The weather today is")
        continuations, weights = await smc(lm, prompt, allowed)
        for i in weights.topk(3).indices:
            print(f"{weights[i]:.2f} {lm.tokenizer.decode(continuations[i])!r}")


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
