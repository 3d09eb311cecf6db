"""Counts an engine's work, and notices when its KV cache is too small for that work."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import repeat
from typing import NamedTuple

from .._tokens import TOKEN_BYTES, Tokens
from ..results import Stats
from .jobs import Job, Piece

_REMEMBERED = 1 << 14  # contexts; up to twice as many are kept
_LOOK_BACK = 512  # a context is recognised by a remembered one that is up to this much shorter
# A shortage: so many contexts and tokens are computed again, and they are a quarter of the work.
_LEAST_CONTEXTS, _LEAST_TOKENS, _SHARE = 4, 64, 4


@dataclass
class Work:
    """An engine's running totals. None of them ever falls."""

    forward_steps: int = 0
    tokens_computed: int = 0
    tokens_reused: int = 0
    tokens_evicted: int = 0
    guesses: int = 0
    guesses_wasted: int = 0
    shortages: int = 0  # how often `ShortageWatch` has found one

    def to_stats(self, rows_served: int, cache_hits: int) -> Stats:
        counts = {name: count for name, count in vars(self).items() if name != "shortages"}
        return Stats(rows_served=rows_served, cache_hits=cache_hits, **counts)


class StepCounts(NamedTuple):
    """What one step did, for the log."""

    number: int
    contexts: int
    waiting: int  # jobs that it left for later steps
    computed: int
    reused: int
    evicted: int

    def describe(self, seconds: float) -> str:
        return (
            f"step {self.number}: {self.contexts} contexts, {self.computed} tokens computed, "
            f"{self.reused} reused, {self.evicted} evicted, {self.waiting} contexts waiting, "
            f"{seconds * 1000:.1f} ms"
        )


class ShortageWatch:
    """Tells when much of the work is for contexts that were evicted while still in use.

    Evictions alone are no sign of that, since a cache that has run for long is always full.

    Args:
        slack: How many tokens of a cached context the engine may compute again in any case.
    """

    def __init__(self, slack: int = 0) -> None:
        self.slack = slack
        self.clear()

    def clear(self) -> None:
        # By the hash of a finished context: the engine's evictions before its last step.
        self._newer: dict[int, int] = {}
        self._older: dict[int, int] = {}
        self._lost_contexts = self._debt = 0

    def note_finished(self, contexts: Iterable[tuple[int, Tokens]], evicted: int) -> None:
        """Remember these contexts, each with its adapter id, and the total of evictions so far."""
        keys = [hash(each.prefix) + hash(each.suffix) + adapter for adapter, each in contexts]
        self._newer.update(zip(keys, repeat(evicted)))
        if len(self._newer) > _REMEMBERED:
            self._newer, self._older = {}, self._newer

    def note_step(self, pieces: Sequence[Piece], evicted_before: int, evicted: int) -> bool:
        """Record a step before its jobs advance, and return whether it shows a KV shortage.

        The counts are the totals of evicted tokens, before and after the step.
        """
        debt = self._debt  # it grows while over 1 in `_SHARE` computed tokens had been evicted
        for job, start, end, _ in pieces:
            debt -= end - start
            is_cold = job.first - start > self.slack and not job.done
            if evicted and is_cold and (lost := self._lost_tokens(job, start, evicted)):
                self._lost_contexts += 1
                debt += _SHARE * lost
        self.note_finished(finished_by(pieces), evicted_before)
        is_short = self._lost_contexts >= _LEAST_CONTEXTS and debt >= (_SHARE - 1) * _LEAST_TOKENS
        self._debt = 0 if is_short else max(debt, 0)
        if not self._debt:
            self._lost_contexts = 0
        return is_short

    def _lost_tokens(self, job: Job, start: int, evicted: int) -> int:
        """How many of a job's tokens from `start` on were computed lately, and then evicted."""
        if job.isolated:
            return 0
        newer, older = self._newer, self._older
        low = max(job.first - _LOOK_BACK, start + self.slack) * TOKEN_BYTES
        tokens = job.tokens.truncated(job.first + 1)
        while tokens.length * TOKEN_BYTES > low:
            cut, base = len(tokens.prefix), hash(tokens.prefix) + job.adapter_id
            for at in range(len(tokens.suffix), max(low - cut, 0), -TOKEN_BYTES):
                key = base + hash(tokens.suffix[:at])
                if newer.get(key, older.get(key, evicted)) < evicted:
                    return min((cut + at) // TOKEN_BYTES, job.first) - start
            tokens = Tokens.of(tokens.prefix)
        return 0


def finished_by(pieces: Iterable[Piece]) -> list[tuple[int, Tokens]]:
    """The adapter id and the context of each job that these pieces finish."""
    return [(job.adapter_id, job.tokens) for job, _, end, _ in pieces if end == job.tokens.length]
