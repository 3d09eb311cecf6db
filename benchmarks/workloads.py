"""Seeded traffic, and how it is put to anything that has `next_token_logprobs`.

Each `run` returns some of its answers, as (context, token ids or None for all, logprobs).
"""

import asyncio
import functools
import random
from dataclasses import dataclass, replace

import numpy as np
import torch

_CHECKED = range(0, 32, 4)  # the contexts whose last draws are returned


def whole(context, row):
    return context, None, row


@dataclass(frozen=True)
class Workload:
    vocabulary: int = 0
    seed: int = 0

    def tokens(self, count, stream=0):
        rng = random.Random(f"{self.seed}/{stream}")
        return [rng.randrange(self.vocabulary) for _ in range(count)]

    @property
    def distinct(self):
        """How many of its rows are for contexts that differ."""
        return self.rows

    def shortened(self):
        """The same in few steps, for a warm-up."""
        return self


@dataclass(frozen=True)
class Smc(Workload):
    size: int = 32
    prompt_length: int = 200
    steps: int = 24
    resampled_every: int = 4

    @property
    def rows(self):
        return self.size * self.steps

    @property
    def distinct(self):
        contexts, count = [()] * self.size, 1
        for tokens, survivors in self.moves():
            contexts = [(*context, token) for context, token in zip(contexts, tokens, strict=True)]
            contexts = [contexts[i] for i in survivors or range(self.size)]
            count += len(set(contexts))
        return count

    @property
    def longest(self):
        return self.prompt_length + self.steps

    def shortened(self):
        return replace(self, steps=3)

    def moves(self):
        """For each step after the first: the tokens to append, then the survivors or None."""
        rng = random.Random(self.seed)
        resamples = self.size > 1
        return [
            (
                self.tokens(self.size, step),
                rng.choices(range(self.size), k=self.size)
                if resamples and step % self.resampled_every == 0
                else None,
            )
            for step in range(1, self.steps)
        ]

    def prepare(self):
        return self.tokens(self.prompt_length), self.moves()

    async def run(self, lm, prompt, moves):
        contexts = [prompt] * self.size
        rows = await asyncio.gather(*map(lm.next_token_logprobs, contexts))
        for tokens, survivors in moves:
            contexts = [context + [token] for context, token in zip(contexts, tokens, strict=True)]  # noqa: RUF005
            if survivors:
                contexts = [contexts[i] for i in survivors]
            rows = await asyncio.gather(*map(lm.next_token_logprobs, contexts))
        return [whole(contexts[i], rows[i]) for i in (0, -1)]


@dataclass(frozen=True)
class MaskedSmc(Smc):
    """smc in which each token is drawn from the allowed half of the vocabulary."""

    def prepare(self):
        return *super().prepare(), torch.Generator().manual_seed(self.seed)

    async def run(self, lm, prompt, moves, generator, in_caller=False):
        allowed = torch.rand(len(lm.byte_vocab), generator=generator) < 0.5
        bias = allowed.float().log()

        async def by_engine(context):
            token, logprob, log_mass = await lm.sample_next(context, allowed)
            return token, logprob + log_mass

        async def by_caller(context):
            row = await lm.next_token_logprobs(context)
            cumulative = (row + bias).exp_().cumsum(0)  # far quicker than torch.multinomial
            point = torch.rand((), generator=generator) * cumulative[-1]
            token = min(int(torch.searchsorted(cumulative, point, right=True)), len(row) - 1)
            return token, float(row[token])

        step = by_caller if in_caller else by_engine
        contexts = [prompt] * self.size
        draws = await asyncio.gather(*map(step, contexts))
        for _, survivors in moves:
            contexts = [[*c, token] for c, (token, _) in zip(contexts, draws, strict=True)]
            if survivors:
                contexts = [contexts[i] for i in survivors]
            draws = await asyncio.gather(*map(step, contexts))
        return [(contexts[i], [draws[i][0]], [draws[i][1]]) for i in _CHECKED]


@dataclass(frozen=True)
class Grammar(Smc):
    """smc through `batch_sample_next`, with another bitmask for every context and step."""

    def prepare(self):
        shape = self.steps, self.size, -(-self.vocabulary // 32)
        bits = np.random.default_rng(self.seed).integers(-(2**31), 2**31, shape, dtype=np.int32)
        return *super().prepare(), bits

    async def run(self, lm, prompt, moves, bits, masked=True):
        masks = iter(bits if masked else [None] * self.steps)
        contexts = [prompt] * self.size
        draws = await lm.batch_sample_next(contexts, bitmask=next(masks))
        for _, survivors in moves:
            contexts = [[*c, drawn.token_id] for c, drawn in zip(contexts, draws, strict=True)]
            contexts = [contexts[i] for i in survivors or range(self.size)]
            draws = await lm.batch_sample_next(contexts, bitmask=next(masks))
        return [(contexts[i], [draws[i].token_id], [draws[i].model_logprob]) for i in _CHECKED]


@dataclass(frozen=True)
class Rollouts(Workload):
    temperature: float = 0
    top_p: float = 1.0
    size = 32
    steps = 64
    rows = size * steps
    longest = 16 + steps

    def prepare(self):
        return ([self.tokens(16, i) for i in range(self.size)],)

    async def run(self, lm, prompts):
        settings = {"stop_ids": [], "temperature": self.temperature, "top_p": self.top_p}
        made = await lm.batch_generate(prompts, self.steps, **settings)
        return [
            (prompts[i] + made[i].token_ids[:-1], made[i].token_ids[-1:], made[i].logprobs[-1:])
            for i in _CHECKED
        ]


@dataclass(frozen=True)
class Ragged(Workload):
    size: int = 32
    prompt_length: int = 16
    steps: int = 24
    rows = size * steps
    longest = prompt_length + steps

    def prepare(self):
        rng = random.Random(self.seed)
        pauses = [[rng.uniform(0, 0.02) for _ in range(self.steps)] for _ in range(self.size)]
        return [self.tokens(self.longest, i) for i in range(self.size)], pauses

    async def run(self, lm, sequences, pauses):
        async def walk(sequence, waits):
            for length, wait in enumerate(waits, self.prompt_length):
                await asyncio.sleep(wait)
                row = await lm.next_token_logprobs(sequence[:length])
            return whole(sequence[:length], row)

        return (await asyncio.gather(*map(walk, sequences, pauses)))[:2]


@dataclass(frozen=True)
class Cold(Workload):
    sizes = (1, 8, 32)
    rows = sum(sizes)
    longest = 64

    def prepare(self):
        return ([[self.tokens(self.longest, (n, i)) for i in range(n)] for n in self.sizes],)

    async def run(self, lm, batches):
        for batch in batches:
            rows = await lm.batch_next_token_logprobs(batch)
        return [whole(batch[i], rows[i]) for i in (0, -1)]


@dataclass(frozen=True)
class Prefixes(Workload):
    rows = longest = 200

    def prepare(self):
        sequence = self.tokens(self.longest)
        return ([sequence[: n + 1] for n in range(self.longest)],)

    async def run(self, lm, prefixes):
        rows = await lm.batch_next_token_logprobs(prefixes)
        return [whole(prefixes[i], rows[i]) for i in (0, 100, -1)]


@dataclass(frozen=True)
class Scoring(Workload):
    """8 continuations of 10 tokens. Their 900-token context is cached before the clock starts."""

    rows = 80
    longest = 910

    def prepare(self):
        return self.tokens(900), [self.tokens(10, i + 1) for i in range(8)]

    async def run(self, lm, context, continuations):
        scores = await lm.batch_score([(context, tail) for tail in continuations])
        return [(context + continuations[-1][:-1], continuations[-1][-1:], scores[-1][-1:])]


@dataclass(frozen=True)
class Control(Workload):
    """A whole genlm-control run: 16 particles write lowercase words after a 200-token prompt."""

    size = 16
    steps = 16
    rows = size * steps
    longest = 200 + steps

    def prepare(self):
        return (self.tokens(200),)

    @staticmethod
    @functools.cache
    def program(lm):
        """The pattern is too long to be finished, so every particle takes every step."""
        from genlm.control import BoolFSA, PromptedLLM

        llm = PromptedLLM(lm)
        return llm, BoolFSA.from_regex(r"( [a-z]+){20}").coerce(llm, f=b"".join)

    async def run(self, lm, prompt):
        from genlm.control import AWRS

        llm, constraint = self.program(lm)
        llm.prompt_ids = prompt
        sampler = AWRS(llm, constraint, seed=self.seed)
        sequences = await sampler.smc(self.size, ess_threshold=0.5, max_tokens=self.steps)
        context = prompt + [token.token_id for token in sequences.contexts[0][:-2]]
        return [whole(context, await lm.next_token_logprobs(context))]


WORKLOADS = {
    "smc": Smc(),
    "smc-24": Smc(size=24, resampled_every=3),
    "smc-wide": Smc(size=320),
    "smc-128": Smc(size=128),
    "smc-long": Smc(prompt_length=2000),
    "single": Smc(size=1, steps=65),
    "ragged": Ragged(),
    "cold": Cold(),
    "prefixes": Prefixes(),
    "score": Scoring(),
    "smc-masked": MaskedSmc(),
    "grammar": Grammar(),
    "rollouts": Rollouts(),
    "rollouts-top-p": Rollouts(temperature=1, top_p=0.9),
    "control": Control(),
}
