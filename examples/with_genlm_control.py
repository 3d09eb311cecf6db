"""Regex-constrained SMC with genlm-control (pip install genlm-control), on this backend.

Usage: python examples/with_genlm_control.py [BACKEND]
"""

import asyncio
import sys

from genlm.control import PromptedLLM

from genlm.backend import Grammar, load_model_by_name
from genlm.backend.control import GrammarSampler


async def smc(lm, prompt, pattern, count=8):
    """Returns each text that `count` particles found, with its estimated probability."""
    llm = PromptedLLM(lm)
    llm.set_prompt_from_str(prompt)
    # In place of AWRS(llm, BoolFSA.from_regex(pattern).coerce(llm, f=b"".join))
    sampler = GrammarSampler(llm, Grammar.regex(pattern))
    sequences = await sampler.smc(n_particles=count, ess_threshold=0.5, max_tokens=8)
    return sequences.decoded_posterior


async def main(backend=None):
    async with load_model_by_name("openai-community/gpt2", backend) as lm:
        years = await smc(lm, "The first people walked on the Moon in", r" (19|20)[0-9][0-9]\.")
        for text, probability in years.items():
            print(f"{probability:.2f} {text!r}")


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
