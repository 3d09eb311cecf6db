"""The workloads under a grammar: rollouts of a JSON record, and SMC over a smaller one."""

import functools
import random
import runpy
from dataclasses import dataclass
from pathlib import Path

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
# genlm-control cannot fix a schema's separators, so both sides get a regular expression.
PATTERN = (
    r'\{"name": "[A-Z][a-z]{1,11}", "age": [1-9][0-9], '
    r'"city": "[A-Z][a-z]{1,11}", "subscribed": (true|false)\}'
)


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

    def smc(self, lm, prompt):
        from genlm.backend import Grammar

        posterior = _example()(lm, prompt, Grammar.regex(PATTERN), self.size)
        return [(prompt, text, weight) for text, weight in posterior.items()]

    async def control_smc(self, lm, prompt, sampler_name):
        llm, sampler = _control_sampler(lm, sampler_name)
        llm.prompt_ids = prompt
        sequences = await sampler.smc(self.size, ess_threshold=0.5, max_tokens=MAX_TOKENS)
        return [(prompt, text, weight) for text, weight in sequences.decoded_posterior.items()]


@functools.cache
def _example():
    return runpy.run_path(str(Path(__file__).parents[1] / "examples" / "json_smc.py"))["smc"]


@functools.cache
def _control_sampler(lm, name):
    from genlm.control import AWRS, BoolFSA, PromptedLLM, eager_token_sampler

    llm, automaton = PromptedLLM(lm), BoolFSA.from_regex(PATTERN)
    if name == "AWRS":
        return llm, AWRS(llm, automaton.coerce(llm, f=b"".join))
    return llm, eager_token_sampler(llm, automaton)
