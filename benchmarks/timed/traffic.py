"""What is timed on the simulated device. All of it is at temperature 1."""

import os
import time
from dataclasses import dataclass

import numpy as np

from ..populations import RESAMPLED_EVERY
from ..workloads import whole
from . import MILLISECONDS


@dataclass(frozen=True)
class Traffic:
    """`size` contexts after a shared prompt, which gain a token at each step.

    `call` is "generate", "draws" or "rows". Draws have a new mask at each step. The
    caller's own work is timed too, and `run` returns an answer as a workload's does.
    """

    call: str
    length: int = 288
    resamples: bool = False
    is_seeded: bool = False
    rejects: bool = False  # it goes on with another token than the one drawn
    own_steps: float = 0  # how long it works between two calls, in steps of the device
    size: int = 1
    vocabulary: int = 0
    steps: int = 0
    seed: int = 0

    def prepare(self):
        """The prompt is the same for every seed, so that only the first run has to compute it."""
        prompt = np.random.default_rng(self.length).integers(self.vocabulary, size=self.length)
        start = [*prompt.tolist(), *divmod(self.seed, self.vocabulary)]
        return ([[*start, n] for n in range(self.size)],)

    async def run(self, lm, contexts):
        if self.call == "generate":
            made = (await lm.batch_generate(contexts, self.steps, stop_ids=[]))[-1]
            return [(contexts[-1] + made.token_ids[:-1], made.token_ids[-1:], made.logprobs[-1:])]
        rng = np.random.default_rng(self.seed)
        for step in range(1, self.steps + 1):
            if self.call == "rows":
                answer = whole(contexts[-1], (await lm.batch_next_token_logprobs(contexts))[-1])
                tokens = rng.integers(self.vocabulary, size=self.size).tolist()
            else:
                seed = step if self.is_seeded else None
                drawn = await lm.batch_sample_next(contexts, allowed=self._mask(rng), seed=seed)
                answer = contexts[-1], [drawn[-1].token_id], [drawn[-1].model_logprob]
                tokens = [each.token_id ^ self.rejects for each in drawn]
            contexts = [[*ids, token] for ids, token in zip(contexts, tokens, strict=True)]
            if self.resamples and step % RESAMPLED_EVERY == 0:
                contexts = [contexts[i] for i in rng.integers(self.size, size=self.size)]
            busy_until = (
                time.perf_counter() + self.own_steps * float(os.environ[MILLISECONDS]) / 1000
            )
            while time.perf_counter() < busy_until:
                pass
        return [answer]

    def _mask(self, rng):
        return rng.random(self.vocabulary) < 0.5
