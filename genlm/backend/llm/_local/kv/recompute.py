"""The plainest strategy: ordinary batches of whole contexts of equal length."""

from ..._seam.jobs import Job
from ..engine import Chunks, Piece
from ..network import Network
from .strategy import Strategy


class RecomputeStrategy(Strategy):
    """Keeps nothing. Unless the model is `causal`, each row takes a pass over its own prefix."""

    name = "recompute"

    def __init__(self, network: Network, causal: bool, batched: bool) -> None:
        super().__init__(network)
        self._causal = causal
        self._batched = batched

    def forward(self, jobs: list[Job], pieces: list[Piece], max_tokens: int) -> Chunks:
        stop, adapter_id = self._stop(jobs[0]), jobs[0].adapter_id
        alike = [job for job in jobs if (self._stop(job), job.adapter_id) == (stop, adapter_id)]
        size = max(1, max_tokens // stop) if self._batched else 1
        pieces += [Piece(job, stop, stop) for job in alike[:size]]
        tokens, rows, spans = self._as_batch(pieces)
        logits, _ = self._network.run_batch(tokens, adapter_id, rows, None, None)
        return zip(logits, spans, strict=True)

    def _stop(self, job: Job) -> int:
        return self.end(job) if self._causal else job.first + 1
