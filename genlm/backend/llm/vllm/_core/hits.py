"""Finds the queries that ask for nothing but a guessed row. Those never become jobs."""

import operator
from collections.abc import Iterable, Mapping
from itertools import compress, repeat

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
    """Queries of one batch, and the guess whose row each reads. The rows are of one step."""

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
        """Its rows are left to the workers, who find them by `requests`."""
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
        """A job for each query, for when they need more than their answers."""
        jobs = job_for_each(self.batch)
        for job in jobs:
            job.streak = self.streak
        return jobs


HitResult = tuple[Hits, Answers[Answer]]


def split_off_hits(batch: AnyBatch, rows: Mapping[Key, Guess]) -> tuple[list[Hits], AnyBatch]:
    """A batch's hits among the guesses that nobody has asked for yet, and its other queries."""
    is_simple = per_op(_reads_one_row, batch.ops)
    if batch.isolated or not (rows and any(is_simple)):
        return [], batch
    guesses = list(map(rows.get, zip(repeat(batch.adapter_id), batch.contexts)))
    steps = [
        guess.step if guess is not None and guess.is_open and simple else None
        for guess, simple in zip(guesses, is_simple, strict=True)
    ]
    hits, rest = [], batch.take(())
    for number in dict.fromkeys(steps):
        indices = list(compress(range(len(steps)), map(operator.eq, steps, repeat(number))))
        part = batch if len(indices) == len(steps) else batch.take(indices)
        if number is None:
            rest = part
        else:
            hits.append(Hits(part, list(filter(None, map(guesses.__getitem__, indices)))))
    return hits, rest


def _reads_one_row(op: Op[object]) -> bool:
    # `cache_kv` wants the KV state itself, which a guess may have lost.
    return op.span == 1 and type(op) not in (Generate, Warm)
