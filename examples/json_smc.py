"""SMC under a JSON schema. The weighted texts follow the model, given that its answer is valid.

Usage: python examples/json_smc.py [BACKEND]
"""

import sys

from genlm.backend import Grammar, load_model_by_name

SCHEMA = {
    "type": "object",
    "properties": {"city": {"type": "string", "maxLength": 20}, "is_capital": {"type": "boolean"}},
    "required": ["city", "is_capital"],
    "additionalProperties": False,
}
CHAT = [{"role": "user", "content": "Name the largest city of France, in JSON."}]

with load_model_by_name("HuggingFaceTB/SmolLM2-135M-Instruct", *sys.argv[1:]) as lm:
    prompt = lm.tokenizer.apply_chat_template(CHAT, add_generation_prompt=True)["input_ids"]
    grammar = Grammar.json(SCHEMA, separators=(", ", ": "))
    print(lm.smc_sync(prompt, max_tokens=48, particles=8, grammar=grammar))
