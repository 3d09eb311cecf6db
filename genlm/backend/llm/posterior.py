"""What `smc` returns: weighted particles, and the distribution over texts that they estimate."""

import functools
import html
import math
import operator
import random
from collections import Counter, defaultdict
from dataclasses import dataclass

from .results import FinishReason

_ROWS, _CHARACTERS = 10, 100  # the most that a printed table shows


@dataclass(frozen=True)
class Particle:
    """One continuation of the prompt, and its weight.

    Attributes:
        token_ids: Its tokens, including the one that ended it.
        text: Their text, cut before the stop as in a `Generation`.
        log_weight: Its log importance weight, not normalised. `-inf` means that it has none.
        finish_reason: `"stop"`, `"length"` or `"dead"`. A potential also gets unfinished particles,
            which have `None`.
        why_dead: For a `"dead"` one, the cause in a sentence. Otherwise `None`.
    """

    token_ids: list[int]
    text: str
    log_weight: float
    finish_reason: FinishReason | None
    why_dead: str | None = None


@dataclass(frozen=True, repr=False)
class Posterior:
    """The result of `smc`. It prints as a table of the likeliest texts.

    Attributes:
        particles: As many as were asked for. Resampling leaves copies among them.
        ess: The effective sample size after each round, before any resampling. A value near 1
            means that one particle had nearly all the weight there, so use more particles.
    """

    particles: list[Particle]
    ess: list[float]

    @functools.cached_property
    def log_evidence(self) -> float:
        """The log of the mean weight. That mean estimates the target's total mass without bias."""
        top = max(particle.log_weight for particle in self.particles)
        if top == -math.inf:
            return top
        total = math.fsum(math.exp(particle.log_weight - top) for particle in self.particles)
        return top + math.log(total / len(self.particles))

    @functools.cached_property
    def probabilities(self) -> dict[str, float]:
        """Each text's estimated probability, likeliest first. Empty if no particle has weight."""
        shares: defaultdict[str, list[float]] = defaultdict(list)
        for particle, weight in self._weighted():
            shares[particle.text].append(weight)
        total = math.fsum(weight for weights in shares.values() for weight in weights)
        pairs = [(text, math.fsum(weights) / total) for text, weights in shares.items()]
        return dict(sorted(pairs, key=operator.itemgetter(1), reverse=True))

    def sample(self, seed: int | None = None) -> Particle:
        """Draw one particle by weight. If none has any, `ValueError` says why."""
        if not (weighted := self._weighted()):
            raise ValueError(self._why_empty())
        particles, weights = zip(*weighted, strict=True)
        generator = random.Random(None if seed is None else operator.index(seed))
        drawn: Particle = generator.choices(particles, weights)[0]
        return drawn

    def __repr__(self) -> str:
        lines = [f"{probability:>11}  {text}" for probability, text in self._rows()]
        return "\n".join([*(["probability  text"] if lines else []), *lines, self._summary()])

    def _repr_html_(self) -> str:
        # A notebook takes $...$ for mathematics, except inside <code>.
        rows = "".join(
            f'<tr><td>{probability}</td><td style="text-align: left">'
            f'<code style="white-space: pre-wrap">{html.escape(text)}</code></td></tr>'
            for probability, text in self._rows()
        )
        head = '<tr><th>probability</th><th style="text-align: left">text</th></tr>'
        table = f"<table>{head}{rows}</table>" if rows else ""
        return f"{table}<p><code>{html.escape(self._summary())}</code></p>"

    def _weighted(self) -> list[tuple[Particle, float]]:
        """The particles that have weight, each with its weight relative to the mean."""
        alive = [particle for particle in self.particles if particle.log_weight > -math.inf]
        return [(particle, math.exp(particle.log_weight - self.log_evidence)) for particle in alive]

    def _rows(self) -> list[tuple[str, str]]:
        pairs = list(self.probabilities.items())
        shown = pairs if len(pairs) <= _ROWS else pairs[: _ROWS - 1]
        rows = [(f"{probability:.3f}", _quote(text)) for text, probability in shown]
        if rest := [probability for _, probability in pairs[len(shown) :]]:
            rows.append((f"{sum(rest):.3f}", f"({len(rest)} more texts)"))
        return rows

    def _summary(self) -> str:
        if not self.probabilities:
            return self._why_empty()
        return (
            f"particles: {len(self.particles)}, lowest effective sample size: "
            f"{min(self.ess):.1f}, log evidence: {self.log_evidence:.2f}"
        )

    def _why_empty(self) -> str:
        too_few = (
            "too few tokens to finish the grammar's text, so raise max_tokens "
            "or leave more room in the context"
        )
        causes = Counter(particle.why_dead or too_few for particle in self.particles)
        parts = [f"{count} of {len(self.particles)}: {why}" for why, count in causes.most_common(3)]
        return f"no particle has weight ({'; '.join(parts)})"


def _quote(text: str) -> str:
    """A text on one line, without control characters, and cut if it is long."""
    return repr(text) if len(text) <= _CHARACTERS else f"{text[:_CHARACTERS]!r}..."
