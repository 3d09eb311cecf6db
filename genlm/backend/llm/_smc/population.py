"""One prompt's particles while they grow, and their resampling."""

import copy
import math
from typing import NamedTuple

import msgspec
import numpy as np

from .._reduce.ops import Generate
from .._tokens import Tokens, unpack
from ..grammar import Grammar
from ..posterior import Particle, Posterior
from ..results import FinishReason
from .settings import Potential


class Problem(NamedTuple):
    """What is asked about one prompt."""

    prompt: Tokens
    op: Generate  # for a whole continuation, so its `max_tokens` is within the context's limit
    mask: bytes | None
    grammar: Grammar | None
    potential: Potential | None


class Path(msgspec.Struct, eq=False, gc=False):
    """A particle that may still change."""

    problem: Problem
    context: Tokens  # the prompt, and the tokens so far
    seed: int = 0  # the draw of its token number n uses this plus n
    count: int = 0  # of its tokens
    content: bytes = b""  # their bytes
    log_weight: float = 0.0  # without the potential, since a huge value would round the rest away
    log_potential: float = 0.0  # the latest value
    finish_reason: FinishReason | None = None
    text: str | None = None  # once it has ended
    why_dead: str | None = None
    is_stuck: bool = False  # it is dead because no further token could be drawn

    def last_tokens(self, count: int) -> bytes:
        return self.context.slice(self.context.length - count, self.context.length)

    def kill(self, why: str | None) -> None:
        self.log_weight, self.finish_reason, self.why_dead = -math.inf, "dead", why

    def to_particle(self) -> Particle:
        ids = unpack(self.last_tokens(self.count)).tolist()
        text = self.content.decode(errors="replace") if self.text is None else self.text
        log_weight = self.log_weight + self.log_potential
        return Particle(ids, text, log_weight, self.finish_reason, self.why_dead)


class Population:
    """The particles of one prompt. Their mean weight always estimates the evidence so far."""

    def __init__(self, problem: Problem, size: int, generator: np.random.Generator) -> None:
        self.problem = problem
        self.paths = [Path(problem, problem.prompt) for _ in range(size)]
        self.ess: list[float] = []
        self._generator = generator
        self._give_new_seeds()

    def unfinished(self) -> list[Path]:
        return [path for path in self.paths if path.finish_reason is None]

    def end_round(self, resample_below: float) -> None:
        """Record the effective sample size, and resample if that is low and a round follows."""
        values = [path.log_potential for path in self.paths if path.log_weight > -math.inf]
        if not values:
            self.ess.append(0.0)
            return
        best = max(values)  # the weights below are relative to it
        log_weights = np.array([p.log_weight + min(p.log_potential - best, 0) for p in self.paths])
        weights = np.exp(log_weights - (top := log_weights.max()))
        total, size = weights.sum(), len(weights)
        self.ess.append(ess := float(total * total / (weights * weights).sum()))
        if ess < resample_below * size and self.unfinished():
            # Finished particles take part like the others, or the two would not stay in proportion.
            points = (np.arange(size) + self._generator.random()) * (total / size)
            parents = weights.cumsum().searchsorted(points, side="right")
            parents = parents.clip(max=weights.nonzero()[0][-1])  # a point may round to the total
            self.paths = [copy.copy(self.paths[parent]) for parent in parents.tolist()]
            log_mean = float(top) + math.log(total / size)
            for path in self.paths:
                path.log_weight = log_mean - (path.log_potential - best)
            self._give_new_seeds()

    def to_posterior(self) -> Posterior:
        return Posterior([path.to_particle() for path in self.paths], self.ess)

    def _give_new_seeds(self) -> None:
        """Offspring must not draw alike, nor use the random numbers of an earlier particle."""
        seeds = self._generator.integers(1 << 62, size=len(self.paths)).tolist()
        for path, seed in zip(self.paths, seeds, strict=True):
            path.seed = seed
