"""Regex-constrained SMC with genlm-control (pip install genlm-control), on this backend.

Usage: python examples/with_genlm_control.py [BACKEND]
"""

import asyncio
import sys

from genlm.control import AWRS, BoolFSA, PromptedLLM

from genlm.backend import load_model_by_name


async def main(backend=None):
    async with load_model_by_name("openai-community/gpt2", backend) as lm:
        llm = PromptedLLM(lm)
        llm.set_prompt_from_str("The first people walked on the Moon in")
        year = BoolFSA.from_regex(r" (19|20)[0-9][0-9]\.").coerce(llm, f=b"".join)
        sequences = await AWRS(llm, year).smc(n_particles=8, ess_threshold=0.5, max_tokens=8)
        for text, probability in sequences.decoded_posterior.items():
            print(f"{probability:.2f} {text!r}")


asyncio.run(main(*sys.argv[1:]))
