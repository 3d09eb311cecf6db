"""Sample a sentence from the model's distribution raised to a power.

That favours sentences that are likely as a whole. A low temperature favours each likely token.

Usage: python examples/power_sampling.py [BACKEND]
"""

import sys

from genlm.backend import load_model_by_name

START = "The best way to learn a language is"

with load_model_by_name("HuggingFaceTB/SmolLM2-135M", *sys.argv[1:]) as lm:
    prompt = lm.tokenizer.encode(START)
    posterior = lm.smc_sync(prompt, max_tokens=20, particles=16, power=4, stop=".")
    print(START + posterior.sample().text)
