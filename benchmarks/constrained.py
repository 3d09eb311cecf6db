"""The workload under a grammar: rollouts of a JSON record."""

import random
from dataclasses import dataclass

import torch

MAX_TOKENS = 256
PROMPT = "Here is a record of one of our customers, as JSON.\n"
_FIELDS = {
    "name": {"type": "string", "maxLength": 24},
    "age": {"type": "integer", "minimum": 18, "maximum": 99},
    "city": {"type": "string", "maxLength": 20},
    "colour": {"enum": ["red", "green", "blue", "yellow"]},
    "subscribed": {"type": "boolean"},
    "summary": {"type": "string", "maxLength": 100},
}
SCHEMA = {
    "type": "object",
    "properties": _FIELDS,
    "required": list(_FIELDS),
    "additionalProperties": False,
    "x-guidance": {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "},
}


@dataclass(frozen=True)
class Constrained:
    """`size` rollouts or particles after one prompt, whose start differs with the seed."""

    size: int
    prompt: tuple[int, ...]
    seed: int
    vocabulary: int

    def prepare(self):
        return ([random.Random(self.seed).randrange(1000, self.vocabulary), *self.prompt],)

    async def roll_out(self, lm, prompt):
        from genlm.backend import Grammar

        grammar = Grammar.json(SCHEMA)
        rollouts = await lm.batch_generate([prompt] * self.size, MAX_TOKENS, grammar=grammar)
        return [
            (prompt, each.token_ids, torch.stack([each.logprobs, each.proposal_logprobs]))
            for each in rollouts
        ]
