"""Finds the batches that ask only for guessed rows. Those are answered with no jobs."""

import operator
from collections.abc import Iterable, Mapping
from itertools import repeat

import msgspec

from ..._batch import Answer, Answers, Step
from ..._reduce.ops import Draw, Generate, Op, Warm, per_op
from ..._reduce.reduce import AnyStep
from ..._schedule.engine import AnyBatch
from ..._schedule.jobs import Job, job_for_each
from ..._schedule.snapshots import Key
from ..._tokens import Tokens
from .guess import Claim, Guess

_request_id = operator.attrgetter("request_id")


class Hits(msgspec.Struct, gc=False):
    """A batch in which each query reads a guessed row, with those guesses, all from one step."""

    batch: AnyBatch
    guesses: list[Guess]
    streak: int = 0  # as in a `Job`

    @property
    def draws(self) -> bool:
        """Whether any of them draws a token."""
        return Draw in map(type, self.batch.ops)

    @property
    def requests(self) -> list[str]:
        return list(map(_request_id, self.guesses))

    def step(self) -> AnyStep:
        """Make the batch's `Step`. The workers fill in its `rows`, from `requests`."""
        batch, zeros = self.batch, [0] * len(self.guesses)
        return Step(batch.ids, batch.ops, batch.masks, batch.seeds, zeros, [1] * len(zeros), zeros)

    def next_guesses(self, claim: Claim, max_length: int) -> list[Guess]:
        """A guess after each draw, with only one for those that must draw the same token.

        Call it once `guesses` have been adopted.
        """
        batch, adapter_id, streak = self.batch, self.batch.adapter_id, self.streak
        # A later query has the very prefix of the batch's context, so it is quick to compare.
        draws: Iterable[tuple[Guess, Op[object], Tokens, int]]
        draws = zip(self.guesses, batch.ops, batch.contexts, batch.ids, strict=True)
        if len(set(self.guesses)) < len(self.guesses):
            draws = {
                (draw[0], op, mask, op.temperature and seed): draw
                for draw, mask, seed in zip(draws, batch.masks, batch.seeds, strict=True)
                if type(op := draw[1]) is Draw
            }.values()
        return [
            Guess(adapter_id, tokens, guess.placement, query_id, claim, streak)
            for guess, op, tokens, query_id in draws
            if type(op) is Draw and guess.placement is not None and tokens.length < max_length
        ]

    def jobs(self) -> list[Job]:
        """A job for each query, for the rare cases that only the backlog can handle."""
        jobs = job_for_each(self.batch)
        for job in jobs:
            job.streak = self.streak
        return jobs


HitResult = tuple[Hits, Answers[Answer]]


def as_hits(batch: AnyBatch, rows: Mapping[Key, Guess]) -> Hits | None:
    """Return the batch as `Hits` if each query reads only an open guess's row, all of one step."""
    if batch.isolated or not (rows and all(per_op(_reads_one_row, batch.ops))):
        return None
    found = map(rows.get, zip(repeat(batch.adapter_id), batch.contexts))
    guesses = [guess for guess in found if guess is not None and guess.is_open]
    if len(guesses) < len(batch.ops) or len({guess.step for guess in guesses}) != 1:
        return None
    return Hits(batch, guesses)


def _reads_one_row(op: Op[object]) -> bool:
    # `cache_kv` wants the KV state itself, which a guess may have lost.
    return op.span == 1 and type(op) not in (Generate, Warm)
