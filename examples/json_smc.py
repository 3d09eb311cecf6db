"""SMC under a JSON schema, with llguidance's masks as they come (pip install llguidance).

Usage: python examples/json_smc.py [BACKEND]
"""

import sys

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
PARTICLES = 8

with load_model_by_name("HuggingFaceTB/SmolLM2-135M-Instruct", *sys.argv[1:]) as lm:
    prompt = lm.tokenizer.apply_chat_template(CHAT, add_generation_prompt=True)["input_ids"]
    grammar = llguidance.LLMatcher.grammar_from_json_schema(SCHEMA)
    start = llguidance.LLMatcher(llguidance.hf.from_tokenizer(lm.tokenizer), grammar)
    particles = [([], start.deep_copy()) for _ in range(PARTICLES)]
    log_weights = torch.zeros(PARTICLES)
    while live := [i for i, (_, matcher) in enumerate(particles) if not matcher.is_stopped()]:
        bitmask = llguidance.numpy.allocate_token_bitmask(len(live), len(lm.byte_vocab))
        for row, i in enumerate(live):
            llguidance.numpy.fill_next_token_bitmask(particles[i][1], bitmask, row)
        draws = lm.batch_sample_next_sync([prompt + particles[i][0] for i in live], bitmask=bitmask)
        for i, drawn in zip(live, draws, strict=True):
            particles[i][0].append(drawn.token_id)
            particles[i][1].consume_token(drawn.token_id)
            log_weights[i] += drawn.log_mass
        weights = log_weights.softmax(0)
        if 1 / weights.square().sum() < PARTICLES / 2:  # the effective sample size
            survivors = [particles[i] for i in weights.multinomial(PARTICLES, replacement=True)]
            particles = [(ids.copy(), matcher.deep_copy()) for ids, matcher in survivors]
            log_weights.zero_()
    print(lm.tokenizer.decode(particles[log_weights.argmax()][0], skip_special_tokens=True))
