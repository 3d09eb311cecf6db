"""Starts an engine, and checks its shortcuts against recomputation before anyone relies on them."""

import contextlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from ..._front.batcher import Batcher
from ..._front.row_cache import default_capacity
from ..._seam.jobs import Query
from ..._seam.ops import ROW, Score
from ..._seam.tokens import pack
from ...errors import BackendError, EngineDeadError, EngineStartError, NonFiniteError
from .engine import VllmEngine
from .launch import Launch

_TAIL = 5
_LONG = 160  # some models keep only the last 128 hidden states of a prefill
_ALPHABET = 8  # few distinct tokens, so that one with a broken embedding is seldom among them
_ATTEMPTS = 3


class _WrongForksError(EngineStartError):
    pass


def start_checked_engine(
    model_name: str,
    opts: Mapping[str, Any],
    width: int,
    why_by_block: str | None,
    shared_memory: bool,
    cache_size: int | None,
) -> VllmEngine:
    """Start an engine. If reuse by token fails the check, start another that reuses by block."""
    most = default_capacity(width)
    cached_rows = most if cache_size is None else cache_size if cache_size <= most else None
    with contextlib.ExitStack() as on_failure:
        launch = Launch(model_name, opts, why_by_block)
        on_failure.callback(launch.close)
        engine = VllmEngine(launch, width)
        on_failure.callback(engine.close)
        by_token = False
        try:
            engine.connect(shared_memory, cached_rows)
            by_token = engine.report.why_by_block is None
            _check(engine, width)
        except (_WrongForksError, EngineDeadError) as error:
            if not by_token:
                raise EngineStartError(f"vLLM failed its start-up check: {error}") from error
            why_by_block = f"reuse by token failed at start-up: {launch.cause() or error}"
        except EngineStartError:
            raise
        except BackendError as error:
            raise EngineStartError(f"rows cannot be captured: {error}") from error
        else:
            engine.restart_counts()
            on_failure.pop_all()
            return engine
    return start_checked_engine(model_name, opts, width, why_by_block, shared_memory, cache_size)


def _check(engine: VllmEngine, width: int) -> None:
    for seed in range(_ATTEMPTS):
        try:
            probe = _Probe(engine, width, seed)
            probe.check_inner_rows()
            probe.check_forks()
        except NonFiniteError as error:
            failure = error
        else:
            engine.call(engine.clear_kv)
            return
    raise EngineStartError(f"every context that was tried failed: {failure}") from failure


class _Probe:
    """Rounding noise varies with the model, so an error is judged by what a wrong tail would do."""

    def __init__(self, engine: VllmEngine, width: int, seed: int) -> None:
        self._engine = engine
        self._batcher = Batcher(engine, width, 0)
        self._rng = np.random.default_rng(seed)
        ids = min(width, engine.num_embeddings)
        self._alphabet = self._rng.choice(ids, min(_ALPHABET, ids), replace=False)

    def check_inner_rows(self) -> None:
        """Read an early row of a long sequence, as a score does."""
        sequence = self._tokens(min(_LONG, self._engine.max_context_length))
        head, rest = sequence[:_TAIL], [*sequence[_TAIL:], sequence[0]]
        queries: list[Query[torch.Tensor]] = [
            Query(pack(head), None, ROW),
            Query(pack(sequence), None, Score(pack(rest))),
        ]
        inner, _ = self._batcher.ask_sync(queries)
        alone, other = self._rows([head, self._with_other_tail(head)], isolated=True)
        if _distance(inner, alone) > 1e-4 + 0.75 * _distance(alone, other):
            raise EngineStartError("this vLLM gives wrong rows for the positions inside a sequence")

    def check_forks(self) -> None:
        """Extend and fork a context that ends inside a block, past a whole one and any window."""
        report, longest = self._engine.report, self._engine.max_context_length - 1
        lengths = (max(report.window, report.block_size), report.block_size, 0)
        length = next((n + _TAIL for n in lengths if n + _TAIL <= longest), max(longest, 1))
        parent = self._tokens(length)
        children = [[*parent, token] for token in self._alphabet[:2].tolist()]
        self._rows([parent[:-1] or parent])
        extended = self._rows([parent])  # in the same request
        forked = [*self._rows(children), *extended]
        recomputed = self._rows([*children, parent], isolated=True)
        (other,) = self._rows([self._with_other_tail(children[0])])
        share = 0.02 if self._engine.is_precise else 0.5
        tolerance = 1e-4 + share * _distance(recomputed[0], other)
        if any(_distance(*pair) > tolerance for pair in zip(forked, recomputed, strict=True)):
            raise _WrongForksError("a forked row disagreed with a recomputed one")

    def _tokens(self, count: int) -> list[int]:
        return list(self._rng.choice(self._alphabet, count).tolist())

    def _with_other_tail(self, context: list[int]) -> list[int]:
        """The context with other tokens just before its last."""
        following = dict(
            zip(self._alphabet.tolist(), np.roll(self._alphabet, 1).tolist(), strict=True)
        )
        tail = [following[token] for token in context[-1 - _TAIL : -1]]
        return [*context[: -1 - _TAIL], *tail, context[-1]]

    def _rows(self, contexts: list[list[int]], isolated: bool = False) -> list[torch.Tensor]:
        return self._batcher.ask_sync(
            [Query(pack(ids), None, ROW) for ids in contexts], isolated=isolated
        )


def _distance(a: torch.Tensor, b: torch.Tensor) -> float:
    return float((a.nan_to_num(neginf=0) - b.nan_to_num(neginf=0)).abs().mean())
