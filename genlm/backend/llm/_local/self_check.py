"""Chooses the fastest path that reproduces a model's ordinary forward pass on a probe."""

import functools
import logging
from collections.abc import Callable

import numpy as np
import torch

from .._seam.engine import Work
from .._seam.jobs import BASE_MODEL, Job, pack
from .kv.batches import RecomputePath, SnapshotPath
from .kv.packed import PackedPath
from .kv.strategy import Ask, Path
from .network import PROBE_ERRORS, Network, UnsupportedModelError

_log = logging.getLogger("genlm.backend")
_AMPLE = 1 << 40
_STEP = 64


class _Probe:
    def __init__(self, network: Network) -> None:
        self._network = network
        length = min(14, network.max_context_length, network.stable_length)
        a, b, c = np.random.default_rng(0).integers(network.num_embeddings, size=(3, length))
        fork = max(length - 5, 1)
        c[:fork] = a[:fork]
        self._sequences = [a, b, c]
        self._expected = [network.reference(s).float().cpu() for s in self._sequences]
        # Waves of (sequence, first, length): prefills, a fork by one token, then longer runs.
        self.prefills = [[(0, 0, fork), (1, fork - 1, fork)]]
        self.everything = [
            *self.prefills,
            [(1, 0, fork // 2 + 1)],
            [(i, fork, fork + 1) for i in (2, 1, 0) if fork < length],
            [(i, fork + 1, length) for i in (0, 2) if fork + 1 < length],
        ]
        self.whole = [[(0, length // 2, length), (1, length - 1, length)]]

    def failure(
        self, make: Callable[[], Path], waves: list[list[tuple[int, int, int]]]
    ) -> str | None:
        """Why the path can't be used, if so."""
        try:
            path = make()
            try:
                for wave in waves:
                    self._check(path, wave)
            finally:
                path.clear()
        except (*PROBE_ERRORS, FloatingPointError) as error:
            return f"{type(error).__name__}: {error}"
        return None

    def _check(self, path: Path, wave: list[tuple[int, int, int]]) -> None:
        asks, expected = [], {}
        for index, first, length in wave:
            job = Job(pack(self._sequences[index][:length]), BASE_MODEL, first, [])
            asks.append(Ask(job, first, length))
            expected[id(job)] = self._expected[index]
        for logits, spans in path.forward(asks, Work()):
            for job, start, stop, row in spans:
                want = expected[id(job)][start:stop]
                got = logits[row : row + stop - start].float().cpu()
                real = want.abs() < 1e4  # some models rule ids out with a huge negative logit
                error = (got - want)[real].square().mean().sqrt()
                if not error <= self._network.tolerance * want[real].std() + 1e-6:
                    raise UnsupportedModelError(f"logits are off by {error:.2g}")


@torch.no_grad()
def choose_paths(network: Network, budget: int, step_size: int) -> tuple[Path, Path]:
    """The path to use, and the one for contexts that are too long for it."""
    probe = _Probe(network)

    def recompute() -> Path:
        return RecomputePath(network, _STEP, causal=True)

    if probe.failure(recompute, probe.whole):
        network.split_head = False
    causal = not probe.failure(recompute, probe.prefills)
    plain = RecomputePath(network, step_size, causal)
    candidates: list[Callable[[int, int], Path]] = [
        lambda budget, step: PackedPath(network, budget, step),
        lambda budget, step: SnapshotPath(network, budget, step, one_by_one=False),
        lambda budget, step: SnapshotPath(network, budget, step, one_by_one=True),
    ]
    for make in candidates if causal and budget else []:
        reason = probe.failure(functools.partial(make, _AMPLE, _STEP), probe.everything)
        if reason is None:
            path = make(budget, step_size)
            _log.info("this model takes the %s path", path.name)
            return path, plain
        _log.info("a faster path does not suit this model (%s)", reason)
    _log.info("this model takes the %s path", plain.name)
    return plain, plain
