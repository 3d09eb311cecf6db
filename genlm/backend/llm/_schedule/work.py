"""Counts an engine's work, and notices when its KV cache is too small for that work."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from .._tokens import TOKEN_BYTES
from ..results import Stats
from .jobs import Job, Piece

_REMEMBERED = 1 << 15  # entries, two for each context; up to twice as many are kept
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
        # By the hash of a finished context: the engine's evictions before its last step. Its length
        # and last token are a key too, since those are far quicker to look for.
        self._newer: dict[int | tuple[int, bytes], int] = {}
        self._older: dict[int | tuple[int, bytes], int] = {}
        self._lost_contexts = self._debt = 0

    def note_finished(self, pieces: Iterable[Piece], evicted: int) -> None:
        """Remember the contexts that these pieces finish, and the total of evictions so far."""
        finished = self._newer
        for job, _, end, _ in pieces:
            if end == (tokens := job.tokens).length:
                finished[hash(tokens) + job.adapter_id] = evicted
                finished[end, tokens.suffix[-TOKEN_BYTES:]] = 0
        if len(finished) > _REMEMBERED:
            self._newer, self._older = {}, finished

    def is_short(self, pieces: Sequence[Piece], evicted_before: int, evicted: int) -> bool:
        """Take in a step, before its jobs advance. The counts are totals, before and after it."""
        debt = self._debt
        for job, start, end, _ in pieces:
            debt -= end - start
            is_cold = job.first - start > self.slack and not job.done
            if evicted and is_cold and (lost := self._lost_tokens(job, start, evicted)):
                self._lost_contexts += 1
                debt += _SHARE * lost
        self.note_finished(pieces, evicted_before)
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
        low = max(job.first - _LOOK_BACK, start + self.slack)
        packed = job.tokens.slice(low, job.first + 1)
        for at in range(len(packed), 0, -TOKEN_BYTES):
            length = low + at // TOKEN_BYTES
            if (ending := (length, packed[at - TOKEN_BYTES : at])) in newer or ending in older:
                key = hash(job.tokens.truncated(length)) + job.adapter_id
                if newer.get(key, older.get(key, evicted)) < evicted:
                    return min(length, job.first) - start
        return 0
