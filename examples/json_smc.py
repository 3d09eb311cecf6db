"""SMC under a JSON schema, with llguidance's masks as they come (pip install llguidance).

The weighted texts follow the model's distribution, given that llguidance accepts its tokens and
that it then ends its answer.

Usage: python examples/json_smc.py [BACKEND]
"""

import sys
from collections import Counter

import llguidance.hf
import llguidance.numpy
import torch

from genlm.backend import load_model_by_name

SCHEMA = {
    "type": "object",
    "properties": {"city": {"type": "string", "maxLength": 20}, "is_capital": {"type": "boolean"}},
    "required": ["city", "is_capital"],
    "additionalProperties": False,
    "x-guidance": {"whitespace_flexible": False, "key_separator": ": ", "item_separator": ", "},
}
CHAT = [{"role": "user", "content": "Name the largest city of France, in JSON."}]


def smc(lm, prompt, schema, count=8):
    """Returns each text that `count` particles found, with its estimated probability."""
    grammar = llguidance.LLMatcher.grammar_from_json_schema(schema)
    start = llguidance.LLMatcher(llguidance.hf.from_tokenizer(lm.tokenizer), grammar)
    particles = [([], start.deep_copy()) for _ in range(count)]
    log_weights = torch.zeros(count)
    # A particle goes on until it has drawn the end token, even when the matcher allows no other.
    # Otherwise "1", which could grow into "10", would pay for that token and "2" would not.
    ends = [lm.tokenizer.eos_token_id], [None]  # None is drawn at a dead end, with weight zero
    while live := [i for i, (ids, _) in enumerate(particles) if ids[-1:] not in ends]:
        bitmask = llguidance.numpy.allocate_token_bitmask(len(live), len(lm.byte_vocab))
        for row, i in enumerate(live):
            matcher = particles[i][1]
            llguidance.numpy.fill_next_token_bitmask(matcher, bitmask, row)
            if matcher.is_error():  # it would now allow the end token, whatever the text
                raise ValueError(matcher.get_error())
        draws = lm.batch_sample_next_sync([prompt + particles[i][0] for i in live], bitmask=bitmask)
        for i, drawn in zip(live, draws, strict=True):
            ids, matcher = particles[i]
            ids.append(drawn.token_id)
            if ids[-1:] not in ends:
                matcher.consume_token(drawn.token_id)
        log_weights[live] += torch.tensor([drawn.log_weight for drawn in draws])
        weights = log_weights.softmax(0)
        if 1 / weights.square().sum() < count / 2:  # the effective sample size
            survivors = [particles[i] for i in weights.multinomial(count, replacement=True)]
            particles = [(ids.copy(), matcher.deep_copy()) for ids, matcher in survivors]
            log_weights.zero_()
    posterior = Counter()
    for (ids, _), weight in zip(particles, log_weights.softmax(0).tolist(), strict=True):
        if ids[-1] is not None:
            posterior[lm.tokenizer.decode(ids[:-1])] += weight
    return posterior


if __name__ == "__main__":
    with load_model_by_name("HuggingFaceTB/SmolLM2-135M-Instruct", *sys.argv[1:]) as lm:
        prompt = lm.tokenizer.apply_chat_template(CHAT, add_generation_prompt=True)["input_ids"]
        posterior = smc(lm, prompt, SCHEMA)
        print(max(posterior, key=posterior.get))
