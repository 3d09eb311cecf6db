"""SMC under a JSON schema. The weighted texts follow the model, given that its answer is valid.

Usage: python examples/json_smc.py [BACKEND]
"""

import sys
from collections import Counter

import torch

from genlm.backend import Grammar, load_model_by_name

SCHEMA = {
    "type": "object",
    "properties": {"city": {"type": "string", "maxLength": 20}, "is_capital": {"type": "boolean"}},
    "required": ["city", "is_capital"],
    "additionalProperties": False,
}
CHAT = [{"role": "user", "content": "Name the largest city of France, in JSON."}]


def smc(lm, prompt, grammar, count=8, stride=8):
    """Returns each text that `count` particles found, with its estimated probability.

    Texts that don't fit in the model's context are left out, so there may be none.
    """
    particles, log_weights = [[]] * count, torch.zeros(count)
    while True:
        # A particle that has ended gains no tokens and no weight.
        steps = lm.batch_generate_sync([prompt] * count, stride, grammar=grammar, so_far=particles)
        particles = [ids + step.token_ids for ids, step in zip(particles, steps, strict=True)]
        log_weights += torch.tensor([step.log_weight for step in steps])
        # One that is cut short of the stride has filled the context, and can never end.
        cut = torch.tensor([step.finish_reason == "length" for step in steps])
        full = cut & torch.tensor([len(step.token_ids) < stride for step in steps])
        log_weights[full] = -torch.inf
        alive = log_weights.isfinite()
        if not alive.any():
            return Counter()
        weights = log_weights.softmax(0)
        if not (cut & alive).any():
            break
        if 1 / weights.square().sum() < count / 2:  # the effective sample size
            particles = [particles[i] for i in weights.multinomial(count, replacement=True)]
            log_weights.zero_()
    posterior = Counter()
    for step, weight in zip(steps, weights.tolist(), strict=True):
        if step.finish_reason == "stop":
            posterior[step.text] += weight
    return posterior


if __name__ == "__main__":
    with load_model_by_name("HuggingFaceTB/SmolLM2-135M-Instruct", *sys.argv[1:]) as lm:
        prompt = lm.tokenizer.apply_chat_template(CHAT, add_generation_prompt=True)["input_ids"]
        posterior = smc(lm, prompt, Grammar.json(SCHEMA, separators=(", ", ": ")))
        print(max(posterior, key=posterior.get))
