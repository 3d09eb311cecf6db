"""Puts a model's learned prompt before every context, so that its KV is kept like any other."""

import msgspec

from ..._schedule.jobs import Job, Piece
from ..._tokens import Tokens, pack
from ..engine import Chunks
from ..network import Network
from .strategy import Strategy


class PromptedStrategy(Strategy):
    """Runs another strategy on longer jobs. Nobody outside sees the prompt's positions."""

    def __init__(self, network: Network, inner: Strategy) -> None:
        super().__init__(network)
        self._inner, self._length = inner, network.prompt_length
        self._prompt = pack(range(-self._length, 0))
        self._done: dict[Job, int] = {}  # for jobs that have got no further than the prompt
        self.name, self._stores = inner.name, inner._stores
        self.max_length = inner.max_length - self._length

    def forward(self, jobs: list[Job], pieces: list[Piece], max_tokens: int) -> Chunks:
        def shortened(longer: list[Piece]) -> list[Piece]:
            n = self._length
            return [Piece(originals[p.job], max(p.start - n, 0), max(p.end - n, 0)) for p in longer]

        self._done = {job: self._done[job] for job in jobs if job in self._done}
        originals = {self._prompted(job): job for job in jobs}
        own: list[Piece] = []
        try:
            for logits, chunk in self._inner.forward(list(originals), own, max_tokens):
                yield logits, shortened(chunk)
            self._done |= {originals[p.job]: p.end for p in own if p.end <= self._length}
            self._note_peak()
        finally:
            pieces += shortened(own)

    def cached(self, job: Job) -> int:
        return max(self._inner.cached(self._prompted(job)) - self._length, 0)

    def discard(self, job: Job) -> None:
        self._inner.discard(self._prompted(job))

    def _prompted(self, job: Job) -> Job:
        return msgspec.structs.replace(
            job,
            tokens=Tokens.of(self._prompt + job.tokens.slice(0, self.stable_end(job))),
            first=job.first + self._length,
            done=job.done + self._length if job.done else self._done.get(job, 0),
        )
