"""Sample a sentence from the model's distribution raised to a power, by SMC over short rollouts.

Usage: python examples/power_sampling.py [BACKEND]
"""

import sys

import torch

from genlm.backend import load_model_by_name


def smc(lm, prompt, power=4, count=16, rounds=5, length=4):
    """Returns `count` equally weighted continuations, of at most `rounds * length` tokens."""
    particles = [([], False)] * count  # the tokens so far, and whether the sentence has ended
    for _ in range(rounds):
        live = [i for i, (_, ended) in enumerate(particles) if not ended]
        contexts = [prompt + particles[i][0] for i in live]
        rollouts = lm.batch_generate_sync(contexts, length, stop=".", temperature=1 / power)
        log_weights = torch.zeros(count)
        for i, rollout in zip(live, rollouts, strict=True):
            particles[i] = particles[i][0] + rollout.token_ids, rollout.finish_reason != "length"
            log_weight = (power * rollout.logprobs - rollout.proposal_logprobs).sum()
            log_weights[i] = -torch.inf if rollout.finish_reason == "dead" else log_weight
        survivors = log_weights.softmax(0).multinomial(count, replacement=True)
        particles = [particles[i] for i in survivors]
    return [ids for ids, _ in particles]


if __name__ == "__main__":
    with load_model_by_name("HuggingFaceTB/SmolLM2-135M", *sys.argv[1:]) as lm:
        prompt = lm.tokenizer.encode("The best way to learn a language is")
        print(lm.tokenizer.decode(prompt + smc(lm, prompt)[0]))
