"""The plainest strategy: ordinary batches of whole contexts of equal length."""

from ..._seam.jobs import Job, Piece
from ..engine import Chunks
from ..network import Network
from .strategy import Strategy


class RecomputeStrategy(Strategy):
    """Keeps nothing. Unless the model is `causal`, each row takes a step over its own prefix."""

    name = "recompute"

    def __init__(self, network: Network, causal: bool, batched: bool) -> None:
        super().__init__(network)
        self._causal = causal
        self._batched = batched

    def forward(self, jobs: list[Job], pieces: list[Piece], max_tokens: int) -> Chunks:
        end, adapter_id = self._end(jobs[0]), jobs[0].adapter_id
        alike = [job for job in jobs if (self._end(job), job.adapter_id) == (end, adapter_id)]
        size = max(1, max_tokens // end) if self._batched else 1
        pieces += [Piece(job, 0, end) for job in alike[:size]]
        tokens, rows, chunks = self._as_batch(pieces)
        logits, _ = self._network.run_batch(tokens, adapter_id, rows, None, None)
        return zip(logits, chunks, strict=True)

    def _end(self, job: Job) -> int:
        return self.stable_end(job) if self._causal else job.first + 1
