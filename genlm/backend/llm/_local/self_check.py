"""Chooses the fastest strategy that reproduces a model's ordinary forward pass on a probe."""

import itertools
import logging
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch

from .._batch import BASE_MODEL
from .._schedule.backlog import Backlog
from .._schedule.jobs import Job, Piece
from .._tokens import Tokens
from .kv.hybrid import HybridStrategy
from .kv.packed import PackedStrategy
from .kv.prompted import PromptedStrategy
from .kv.snapshot import SnapshotStrategy
from .kv.strategy import RecomputeStrategy, Strategy
from .network import PROBE_ERRORS, CodeTraits, Network, UnsupportedModelError

_log = logging.getLogger("genlm.backend")
_AMPLE_BYTES = 1 << 40
_LENGTH = 14
_LENGTH_FOR_CUSTOM_CODE = 80  # a hook may act on later positions only
_MAX_LENGTH = 1 << 14  # to check: a plain pass needs memory for all its tokens at once
_LAST_ROWS = 6  # that a check of a long sequence compares
_POSITIONAL = (
    "a hook or a patch acts by a token's place in the step or by the step's shape, so each row "
    "takes a forward pass of its own; choose tokens by their ids or position_ids instead"
)
_ATTEMPTS = 4  # at finding sequences whose logits are not NaN
_FLOAT32_EPS = torch.finfo(torch.float32).eps
_FASTEST_FIRST = [("packed", False), *itertools.product(("hybrid", "snapshot"), (False, True))]

Trial = list[tuple[int, int, int]]  # jobs that run together: (sequence, first position, length)


class Choice(NamedTuple):
    """The shortcuts that leave a model's rows as they are. By default, none."""

    batched: bool = False  # contexts may share a step
    causal: bool = False  # one step gives the rows after all of a context's prefixes
    split_head: bool = False
    kv: str | None = None  # "packed", "hybrid" or "snapshot"
    one_by_one: bool = False  # a snapshot is resumed by one token in each step
    why_slower: str | None = None
    has_unread_code: bool = False  # as in `CodeTraits`
    checked_length: int | None = None  # if set, longer contexts need `check_longer` first
    step_limit: int = 0  # the most tokens that unread code has been checked on in one step

    def make_strategy(self, network: Network, budget: int) -> Strategy:
        network.split_head = self.split_head
        if self.kv is None:
            return RecomputeStrategy(network, self.causal, self.batched)
        if self.kv == "packed":
            strategy: Strategy = PackedStrategy(network, budget)
        else:
            kind = HybridStrategy if self.kv == "hybrid" else SnapshotStrategy
            strategy = kind(network, budget, self.one_by_one)
        return PromptedStrategy(network, strategy) if network.prompt_length else strategy


class Probe:
    """Compares the strategies with the model's ordinary forward pass, on a few random sequences.

    Each holds `input_ids` after its first two tokens.
    """

    def __init__(self, network: Network, input_ids: Sequence[int] = ()) -> None:
        self._network, self._input_end = network, 2 + len(input_ids)
        wanted = _LENGTH_FOR_CUSTOM_CODE if network.has_custom_code else _LENGTH
        wanted = max(wanted, self._input_end + 6)
        self._length = length = min(wanted, network.info.max_context_length, network.stable_length)
        self._fork = fork = max(length - 5, 1)
        rng = np.random.default_rng(0)
        for _ in range(_ATTEMPTS):
            ids = rng.integers(network.info.num_embeddings, size=_LENGTH * 2)
            self._sequences = rng.choice(ids, size=(3, length))
            self._sequences[:, 2 : self._input_end] = input_ids
            self._sequences[2, :fork] = self._sequences[0, :fork]
            self._expected = [self._reference(index) for index in range(3)]
            self.has_nan = any(bool(logits.isnan().any()) for logits in self._expected)
            if not self.has_nan:
                self._tolerance = self._measure_tolerance()
                break

    def choose(self, keep_kv: bool) -> Choice:
        """The fastest choice that agrees with the ordinary forward pass. Raises if none does."""
        network = self._network
        traits = network.read_custom_code() if network.has_custom_code else CodeTraits()
        choice = self._choose(keep_kv, traits)
        if choice.kv == "snapshot" or (traits.is_unread and choice.causal):
            return choice._replace(
                has_unread_code=traits.is_unread,
                checked_length=self._length,
                step_limit=self._length,
            )
        return choice

    def failure_after_input(self, choice: Choice) -> str | None:
        """Why the choice can't be used for contexts with the probe's input, if so."""
        if self.has_nan:
            return "its logits are NaN"
        end, fork, length = self._input_end, self._fork, self._length
        trials = [
            [(0, end - 1, end)],
            [(0, end, fork), (1, end - 1, fork)],
            [(index, fork, fork + 1) for index in range(3)],
        ]
        last_rows = [(index, length - 1, length) for index in range(3)]
        return self._failure(choice, [*(trials if choice.causal else ()), last_rows])

    def check_longer(self, choice: Choice, length: int, max_tokens: int) -> Choice:
        """The choice, if it also holds for contexts of this length, and otherwise a plainer one.

        A model's own cache, or a user's code, may go wrong only past some length. The check goes
        further than asked, so that growing contexts seldom need another.
        """
        network = self._network
        limit = min(_MAX_LENGTH, network.info.max_context_length, network.stable_length)
        length = min(limit, length * 3 // 2 + _LAST_ROWS)
        if length < self._length + _LAST_ROWS:
            return choice._replace(checked_length=None, step_limit=self._length)
        try:
            with network.spare_pool():
                error = self._error_at(choice, length, max_tokens)
        except (MemoryError, torch.OutOfMemoryError) as raised:
            raised.add_note(f"This was a check of the model's KV reuse on {length} tokens.")
            raise
        except PROBE_ERRORS as raised:
            failure = f"{type(raised).__name__}: {raised}"
        else:
            if error <= (2 if network.is_low_precision else 4) * self._tolerance:
                checked = length - _LAST_ROWS if length < limit else None
                return choice._replace(checked_length=checked, step_limit=length)
            failure = f"logits are off by {error:.2g}"
        reason = f"with {length} tokens, a faster path differs from its forward pass ({failure})"
        if choice.has_unread_code:
            return Choice(why_slower=reason)
        return choice._replace(kv=None, why_slower=reason, checked_length=None)

    def _error_at(self, choice: Choice, length: int, max_tokens: int) -> float:
        """How far a choice is from one plain pass over a long sequence."""
        network, known = self._network, self._sequences[0]
        tokens = np.r_[known, np.random.default_rng(1).choice(known, length - len(known))]
        early = np.arange(len(known))[-_LAST_ROWS:]
        late = np.arange(length)[-_LAST_ROWS:]
        network.split_head = choice.split_head
        early_rows, late_rows = network.run_batch(
            tokens[None], BASE_MODEL, [early, late], None, None
        )[0]
        error = _usual_error(early_rows, self._expected[0][early])
        if choice.kv is None:
            return error
        # Steps that start at odd places, then one token at a time, and then two.
        ends = sorted({len(known) // 2 + 1, *late[:-1].tolist(), length})
        strategy, rows = choice.make_strategy(network, _AMPLE_BYTES), []
        try:
            for start, end in itertools.pairwise([0, *ends]):
                first = start if start >= late[0] else end - 1
                job = Job(Tokens.from_ids(tokens[:end]), BASE_MODEL, first, [])
                rows += [logits.cpu() for _, _, logits in _run(strategy, [job], max_tokens)]
        finally:
            strategy.clear()
        return max(error, _usual_error(torch.cat(rows)[-len(late) :], late_rows.cpu()))

    def _choose(self, keep_kv: bool, traits: CodeTraits) -> Choice:
        length, fork = self._length, self._fork
        last_rows = [[(index, length - 1, length) for index in range(3)]]
        prefills = [[(0, 0, fork), (1, fork - 1, fork)]]
        steps = [
            *prefills,
            [(1, 0, fork // 2 + 1)],
            [(i, fork, fork + 1) for i in (2, 1, 0) if fork < length],
            [(i, at, at + 1) for i, at in ((0, fork + 1), (1, fork // 2 + 1)) if at < length],
            [(i, fork + 2, length) for i in (0, 2) if fork + 2 < length],
        ]
        if self._network.has_custom_code:  # it may take a step of one token for decoding
            prefills = [*prefills, [(0, 0, 1)]]
            steps += [[(1, at, at + 1)] for at in [fork // 2 + 2] if at < length]
        choice = Choice(batched=not traits.reads_batch, causal=True, split_head=True)
        reason = _POSITIONAL if traits.reads_positions else self._network.why_only_whole_passes
        if reason or self._failure(choice, last_rows + prefills):
            choice = choice._replace(split_head=False)
            reason = reason or self._failure(choice, last_rows + prefills)
        if reason:
            # Code that was seen to tell positions apart may hide more behind its branches.
            is_batched = choice.batched and not (traits.reads_positions and traits.is_unread)
            return self._choose_step_per_row(last_rows, is_batched)._replace(why_slower=reason)
        for kv, one_by_one in _FASTEST_FIRST if keep_kv else ():
            candidate = choice._replace(kv=kv, one_by_one=one_by_one)
            if (failure := self._failure(candidate, steps)) is None:
                return candidate._replace(why_slower=None if kv == "hybrid" else reason)
            _log.info("a faster path does not suit this model (%s)", failure)
            reason = reason or failure
        return choice._replace(why_slower=reason)

    def _choose_step_per_row(self, trials: list[Trial], is_batched: bool) -> Choice:
        for choice in dict.fromkeys([Choice(batched=is_batched), Choice()]):
            if (failure := self._failure(choice, trials)) is None:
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

    def _failure(self, choice: Choice, trials: list[Trial]) -> str | None:
        """Why the choice can't be used, if so."""
        try:
            strategy = choice.make_strategy(self._network, _AMPLE_BYTES)
            try:
                for trial in trials:
                    self._check(strategy, trial)
            finally:
                strategy.clear()
        except UnsupportedModelError as error:
            return str(error)
        except PROBE_ERRORS as error:
            return f"{type(error).__name__}: {error}"
        return None

    def _check(self, strategy: Strategy, trial: Trial) -> None:
        expected = {
            Job(Tokens.from_ids(self._sequences[i][:end]), BASE_MODEL, first, []): self._expected[i]
            for i, first, end in trial
        }
        for job, start, rows in _run(strategy, list(expected), 4 * self._length):
            error = _error(rows, expected[job][start : start + len(rows)])
            if not error <= self._tolerance:
                raise UnsupportedModelError(
                    f"logits are off by {error:.2g}, where it rounds by {self._tolerance:.2g}"
                )


def _run(
    strategy: Strategy, jobs: list[Job], max_tokens: int
) -> Iterator[tuple[Job, int, torch.Tensor]]:
    """Finish the jobs. Yield their logits in parts, each with the position that it starts at."""
    backlog = Backlog()
    backlog.add(jobs)
    while backlog:
        pieces: list[Piece] = []
        for logits, chunk in strategy.forward(list(backlog), pieces, max_tokens):
            each = logits.split([piece.end - piece.start for piece in chunk])
            yield from ((p.job, p.start, rows) for p, rows in zip(chunk, each, strict=True))
        backlog.advance(pieces)


def _usual_error(got: torch.Tensor, want: torch.Tensor) -> float:
    """The median of the rows' errors. Rounding may send a single token to another expert."""
    return float(np.median(list(map(_error, got.split(1), want.split(1)))))


def _is_real(logits: torch.Tensor) -> torch.Tensor:
    return logits.abs() < 1e4  # some models rule ids out with a huge negative logit


def _error(got: torch.Tensor, want: torch.Tensor) -> float:
    """The root mean square difference, less each row's mean, which the softmax removes."""
    real = _is_real(want)
    difference = (got.float().cpu() - want.float()).where(real, 0)
    difference -= difference.sum(-1, keepdim=True) / real.sum(-1, keepdim=True)
    return float(difference[real].square().mean().sqrt())
