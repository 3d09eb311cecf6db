"""Sample a sentence from the model's distribution raised to a power, by SMC over short rollouts.

Usage: python examples/power_sampling.py [BACKEND]
"""

import sys

import torch

from genlm.backend import load_model_by_name

POWER, PARTICLES = 4, 16

with load_model_by_name("HuggingFaceTB/SmolLM2-135M", *sys.argv[1:]) as lm:
    prompt = lm.tokenizer.encode("The best way to learn a language is")
    particles = [([], False)] * PARTICLES  # the tokens so far, and whether the sentence has ended
    for _ in range(5):
        live = [i for i, (_, ended) in enumerate(particles) if not ended]
        contexts = [prompt + particles[i][0] for i in live]
        rollouts = lm.batch_generate_sync(contexts, 4, stop=".", temperature=1 / POWER)
        log_weights = torch.zeros(PARTICLES)
        for i, rollout in zip(live, rollouts, strict=True):
            particles[i] = particles[i][0] + rollout.token_ids, rollout.finish_reason != "length"
            log_weights[i] = (POWER * rollout.logprobs - rollout.proposal_logprobs).sum()
        survivors = log_weights.softmax(0).multinomial(PARTICLES, replacement=True)
        particles = [particles[i] for i in survivors]
    print(lm.tokenizer.decode(prompt + particles[0][0]))
