"""Chooses the fastest path that reproduces a model's ordinary forward pass on a probe."""

import logging
from typing import NamedTuple

import numpy as np
import torch

from .._seam.engine import Work
from .._seam.jobs import BASE_MODEL, Job, pack
from .kv.batches import RecomputePath, SnapshotPath
from .kv.packed import PackedPath
from .kv.strategy import Ask, Path
from .network import PROBE_ERRORS, Network, UnsupportedModelError

_log = logging.getLogger("genlm.backend")
_AMPLE_BYTES = 1 << 40
_LENGTH = 14
_LENGTH_FOR_CUSTOM_CODE = 80  # a hook may act on later positions only
_ATTEMPTS = 4  # at finding sequences whose logits are not NaN
_FLOAT32_EPS = torch.finfo(torch.float32).eps

Wave = list[tuple[int, int, int]]  # (sequence, first position, length)


class Choice(NamedTuple):
    """The shortcuts that leave a model's rows as they are. By default, none."""

    batched: bool = False  # contexts may share a pass
    causal: bool = False  # one pass gives the rows after all of a context's prefixes
    split_head: bool = False
    kv: str | None = None  # "packed", "snapshot" or "snapshot by token"
    why_not_packed: str | None = None

    def make_path(self, network: Network, budget: int, step_size: int) -> Path:
        network.split_head = self.split_head
        if self.kv == "packed":
            return PackedPath(network, budget, step_size)
        if self.kv is not None:
            return SnapshotPath(network, budget, step_size, one_by_one=self.kv != "snapshot")
        return RecomputePath(network, step_size if self.batched else 1, self.causal)


class Probe:
    """A few sequences, their logits from the ordinary forward pass, and how much those round."""

    def __init__(self, network: Network) -> None:
        self._network = network
        wanted = _LENGTH_FOR_CUSTOM_CODE if network.has_custom_code else _LENGTH
        self._length = length = min(wanted, network.max_context_length, network.stable_length)
        self._fork = fork = max(length - 5, 1)
        rng = np.random.default_rng(0)
        for _ in range(_ATTEMPTS):
            ids = rng.integers(network.num_embeddings, size=_LENGTH * 2)
            self._sequences = rng.choice(ids, size=(3, length))
            self._sequences[2, :fork] = self._sequences[0, :fork]
            self._expected = [self._reference(index) for index in range(3)]
            self.has_nan = any(bool(logits.isnan().any()) for logits in self._expected)
            if not self.has_nan:
                self._tolerance = self._measure_tolerance()
                break

    def choose(self, keep_kv: bool) -> Choice:
        """The fastest choice that agrees with the ordinary pass. Raises if none does."""
        length, fork = self._length, self._fork
        last_rows = [[(index, length - 1, length) for index in range(3)]]
        prefills = [[(0, 0, fork), (1, fork - 1, fork)]]
        steps = [
            *prefills,
            [(1, 0, fork // 2 + 1)],
            [(i, fork, fork + 1) for i in (2, 1, 0) if fork < length],
            [(i, fork + 1, length) for i in (0, 2) if fork + 1 < length],
        ]
        choice = Choice(batched=True, causal=True, split_head=True)
        reason = self._network.why_only_whole_passes
        if reason or self._failure(choice, last_rows + prefills):
            choice = choice._replace(split_head=False)
            reason = reason or self._failure(choice, last_rows + prefills)
        if reason:
            return self._choose_pass_per_row(last_rows)._replace(why_not_packed=reason)
        for kv in ("packed", "snapshot", "snapshot by token") if keep_kv else ():
            failure = self._failure(choice._replace(kv=kv), steps)
            if failure is None:
                return choice._replace(kv=kv, why_not_packed=reason)
            _log.info("a faster path does not suit this model (%s)", failure)
            reason = reason or failure
        return choice._replace(why_not_packed=reason)

    def _choose_pass_per_row(self, waves: list[Wave]) -> Choice:
        for choice in (Choice(batched=True), Choice()):
            if (failure := self._failure(choice, waves)) is None:
                return choice
        raise UnsupportedModelError(f"this model's own rows can't be reproduced ({failure})")

    def _reference(self, index: int) -> torch.Tensor:
        return self._network.reference(self._sequences[None, index])[0].cpu()

    def _measure_tolerance(self) -> float:
        """The error that rounding alone may cause, in logits."""
        network, first = self._network, self._expected[0]
        values = first.float()[_is_real(first)]
        spread, size = float(values.std()), float(values.square().mean().sqrt())
        eps = max(torch.finfo(network.logits_dtype or first.dtype).eps, 16 * _FLOAT32_EPS)
        least = max(network.tolerance * spread, eps * size) + 1e-6
        if not _error(self._reference(0), first) <= least:
            raise UnsupportedModelError(
                "this model gives other logits each time it is called; is dropout on? Call eval()"
            )
        # A batch rounds otherwise than one sequence, and 8-bit layers share scales across it. The
        # smallest change is taken, since code that mishandles a batch gets some sequence right.
        try:
            noise = min(map(_error, network.reference(self._sequences).cpu(), self._expected))
        except PROBE_ERRORS:
            return least
        most = 0.5 * spread if network.is_low_precision else 1e-3 * spread + 4 * eps * size
        return max(least, min(4 * noise, most))

    def _failure(self, choice: Choice, waves: list[Wave]) -> str | None:
        """Why the choice can't be used, if so."""
        try:
            path = choice.make_path(self._network, _AMPLE_BYTES, 4 * self._length)
            try:
                for wave in waves:
                    self._check(path, wave)
            finally:
                path.clear()
        except UnsupportedModelError as error:
            return str(error)
        except (*PROBE_ERRORS, FloatingPointError) as error:
            return f"{type(error).__name__}: {error}"
        return None

    def _check(self, path: Path, wave: Wave) -> None:
        asks, expected = [], {}
        for index, first, length in wave:
            job = Job(pack(self._sequences[index][:length]), BASE_MODEL, first, [])
            asks.append(Ask(job, first, length))
            expected[id(job)] = self._expected[index]
        for logits, spans in path.forward(asks, Work()):
            for job, start, stop, row in spans:
                error = _error(logits[row : row + stop - start], expected[id(job)][start:stop])
                if not error <= self._tolerance:
                    raise UnsupportedModelError(
                        f"logits are off by {error:.2g}, where it rounds by {self._tolerance:.2g}"
                    )


def _is_real(logits: torch.Tensor) -> torch.Tensor:
    return logits.abs() < 1e4  # some models rule ids out with a huge negative logit


def _error(got: torch.Tensor, want: torch.Tensor) -> float:
    """The root mean square difference, less each row's mean, which the softmax removes."""
    real = _is_real(want)
    difference = (got.float().cpu() - want.float()).where(real, 0)
    difference -= difference.sum(-1, keepdim=True) / real.sum(-1, keepdim=True)
    return float(difference[real].square().mean().sqrt())
