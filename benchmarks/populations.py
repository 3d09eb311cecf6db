"""Many long contexts that advance in lockstep, for timing the host's share of a step."""

import asyncio
import contextlib
import time
from dataclasses import dataclass

import numpy as np

from .workloads import whole

RESAMPLED_EVERY = 5


class Stopwatch:
    """A clock that can leave out the sampler's own work."""

    def __init__(self):
        self.left_out = 0.0

    def read(self):
        return time.perf_counter() - self.left_out

    @contextlib.contextmanager
    def paused(self):
        start = time.perf_counter()
        yield
        self.left_out += time.perf_counter() - start


STOPWATCH = Stopwatch()


@dataclass(frozen=True)
class Population:
    """`size` contexts that differ only after a shared prompt, and gain a token at each step.

    `call` is "generate", "draws" or "rows". `run` returns an answer as a workload's does.
    """

    call: str
    size: int
    length: int
    vocabulary: int
    steps: int = 28
    as_lists: bool = False
    is_gathered: bool = False  # each context has a call of its own
    seed: int = 0

    def prepare(self):
        return ()

    def contexts(self, as_lists):
        """The prompt is the same for every seed, so that only the first run has to compute it."""
        prompt = np.random.default_rng(self.length).integers(self.vocabulary, size=self.length - 3)
        seed = self.seed % self.vocabulary
        ends = [(seed, *divmod(n, self.vocabulary)) for n in range(self.size)]
        if as_lists:
            prompt = prompt.tolist()
            return [[*prompt, *end] for end in ends]
        return [np.append(prompt, end).astype(np.int32) for end in ends]

    async def run(self, lm):
        with STOPWATCH.paused():
            rng, contexts = np.random.default_rng(self.seed), self.contexts(self.as_lists)
        if self.call == "generate":
            made = (await lm.batch_generate(contexts, self.steps, stop_ids=[], temperature=0))[-1]
            context, token_ids = [*contexts[-1], *made.token_ids[:-1]], made.token_ids[-1:]
            return [(context, token_ids, made.logprobs[-1:])]
        ask = lm.batch_sample_next if self.call == "draws" else lm.batch_next_token_logprobs
        one = lm.sample_next if self.call == "draws" else lm.next_token_logprobs
        for step in range(self.steps):
            with STOPWATCH.paused():
                contexts = self._advanced(contexts, rng, step) if step else contexts
            asked = asyncio.gather(*map(one, contexts)) if self.is_gathered else ask(contexts)
            last = (await asked)[-1]
        context = np.array(contexts[-1]).tolist()
        if self.call == "draws":
            return [(context, [last.token_id], [last.model_logprob])]
        return [whole(context, last)]

    def _advanced(self, contexts, rng, step):
        if step % RESAMPLED_EVERY == 0:
            contexts = [contexts[i] for i in rng.integers(self.size, size=self.size)]
        tokens = rng.integers(self.vocabulary, size=self.size, dtype=np.int32)
        if self.as_lists:
            return [[*c, token] for c, token in zip(contexts, tokens.tolist(), strict=True)]
        return [np.append(c, token) for c, token in zip(contexts, tokens, strict=True)]
