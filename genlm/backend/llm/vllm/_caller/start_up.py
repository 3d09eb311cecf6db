"""Starts an engine, and checks its shortcuts against recomputation before anyone relies on them."""

import contextlib
import itertools
import math
from collections.abc import Callable, Mapping

import numpy as np
import torch

from ..._front.batcher import Batcher
from ..._front.options import Options
from ..._front.rounding import (
    NOISE_MARGIN,
    Precision,
    distance,
    equal_up_to_rounding,
    passes,
    rounding_limit,
)
from ..._front.row_cache import default_capacity
from ..._seam.jobs import Query
from ..._seam.ops import ROW, Score
from ..._seam.tokens import Tokens, pack
from ...errors import BackendError, EngineDeadError, EngineStartError, NonFiniteError
from .dtypes import precision_of
from .engine import VllmEngine
from .launch import Launch
from .links import Note

_TAIL = 5
_LONG = 160  # some models keep only the last 128 hidden states of a prefill
_ALPHABET = 8  # few distinct tokens, so that one with a broken embedding is seldom among them
_ATTEMPTS = 3  # at finding tokens whose rows are not NaN


class _WrongForksError(EngineStartError):
    pass


def start_checked_engine(
    model_name: str,
    opts: Mapping[str, object],
    width: int,
    why_by_block: str | None,
    shared_memory: bool,
    options: Options,
    join_seconds: float,
) -> VllmEngine:
    """Start an engine. If reuse by token fails the check, start another that reuses by block."""
    most, cache_size = default_capacity(width), options.cache_size
    cached_rows = most if cache_size is None else cache_size if cache_size <= most else None
    with contextlib.ExitStack() as on_failure:
        launch = Launch(model_name, opts, why_by_block, join_seconds)
        on_failure.callback(launch.close)
        engine = VllmEngine(launch, width)
        on_failure.callback(engine.close)
        on_failure.callback(launch.further_hosts.close, Note("end", "the start-up check failed"))
        by_token = False
        try:
            engine.connect(shared_memory, cached_rows, options.device)
            by_token = engine.report.why_by_block is None
            for _ in engine.each_rank():
                _check(engine, width)
        except (_WrongForksError, EngineDeadError) as error:
            if not (by_token and launch.further_hosts.may_restart):
                raise EngineStartError(f"vLLM failed its start-up check: {error}") from error
            why_by_block = f"reuse by token failed at start-up: {launch.cause() or error}"
            launch.further_hosts.close(Note("again"))
        except EngineStartError:
            raise
        except BackendError as error:
            raise EngineStartError(f"rows cannot be captured: {error}") from error
        else:
            engine.mark_started()
            on_failure.pop_all()
            return engine
    return start_checked_engine(
        model_name, opts, width, why_by_block, shared_memory, options, join_seconds
    )


def _check(engine: VllmEngine, width: int) -> None:
    seeds = itertools.count()

    def trial(check: Callable[[_StartUpCheck], bool]) -> bool:
        for _ in range(_ATTEMPTS):
            try:
                return check(_StartUpCheck(engine, width, next(seeds)))
            except NonFiniteError as error:
                failure = error
        raise EngineStartError(f"every context that was tried failed: {failure}") from failure

    if not passes(lambda: trial(_StartUpCheck.inner_rows_are_right)):
        raise EngineStartError(
            "this vLLM gives wrong rows for the positions inside a sequence, or the model's "
            "attention is not causal"
        )
    if not passes(lambda: trial(_StartUpCheck.forks_are_right)):
        raise _WrongForksError("a forked row disagreed with a recomputed one")
    if engine.report.why_by_block is None and not passes(
        lambda: trial(_StartUpCheck.copies_are_whole)
    ):
        raise _WrongForksError("a fork at the end of a block lost some of its KV state")
    engine.call(engine.clear_kv)


class _StartUpCheck:
    """Asks an engine for the same rows in different ways, with tokens that a seed picks."""

    def __init__(self, engine: VllmEngine, width: int, seed: int) -> None:
        self._engine = engine
        self._precision = precision_of(engine.launch.llm.vllm_config)
        self._batcher = Batcher(engine, width, 0)
        self._rng = np.random.default_rng(seed)
        ids = min(width, engine.info.num_embeddings)
        self._alphabet = self._rng.choice(ids, min(_ALPHABET, ids), replace=False)

    def inner_rows_are_right(self) -> bool:
        """Read an early row of a long sequence, as a score does."""
        sequence = self._tokens(min(_LONG, self._engine.info.max_context_length))
        head, rest = sequence[:_TAIL], [*sequence[_TAIL:], sequence[0]]
        queries: list[Query[torch.Tensor]] = [
            Query(Tokens.from_ids(head), None, ROW),
            Query(Tokens.from_ids(sequence), None, Score(pack(rest))),
        ]
        inner, _ = self._batcher.ask_sync(queries)
        alone, other = self._rows([head, self._with_other_tail(head)], isolated=True)
        error, contrast = distance(inner, alone), distance(other, alone)
        if error <= rounding_limit(alone, self._precision, contrast=contrast):
            return True
        in_long_step, _ = self._rows([head, sequence], isolated=True)  # by other kernels
        noise = distance(in_long_step, alone)
        return error <= rounding_limit(alone, self._precision, noise, contrast)

    def forks_are_right(self) -> bool:
        """Extend and fork a context that ends inside a block, past a whole one and any window."""
        report, longest = self._engine.report, self._engine.info.max_context_length - 1
        lengths = (max(report.window, report.block_size), report.block_size, 0)
        length = next((n + _TAIL for n in lengths if n + _TAIL <= longest), max(longest, 1))
        parent = self._tokens(length)
        children = self._children(parent)
        for missing in (3, 2, 1):  # a kernel may put off writing a state for some steps
            self._rows([parent[:-missing] or parent])
        extended = self._rows([parent])  # in the same request
        forked = [*self._rows(children), *extended]
        recomputed = self._rows([*children, parent], isolated=True)
        (other,) = self._rows([self._with_other_tail(children[0])])
        error, contrast = max(map(distance, forked, recomputed)), distance(other, recomputed[0])
        if error <= rounding_limit(recomputed[0], self._precision, contrast=contrast):
            return True
        (alone,) = self._rows(children[:1], isolated=True)
        noise = distance(alone, recomputed[0])
        return error <= rounding_limit(recomputed[0], self._precision, noise, contrast)

    def copies_are_whole(self) -> bool:
        """Fork at a block's last position, and compare with the same step in the original block.

        The same kernels get the same numbers both times. So even in half precision the rows agree
        closely, and a few lost positions show, which they would not against recomputation.
        """
        length = min(self._engine.report.block_size, self._engine.info.max_context_length) - 1
        parent = self._tokens(max(length, 1))
        child, sibling = self._children(parent)
        forked = self._last_step([parent, sibling, child])  # first, so no block has its KV by luck
        without_fork = [parent, child, sibling, child]  # the last is a new request, as a fork is
        in_place = self._last_step(without_fork)
        if forked is None or in_place is None:
            return True
        if equal_up_to_rounding(forked, in_place, Precision.FLOAT32):
            return True
        again = self._last_step(without_fork)  # some kernels add up in no fixed order
        noise = math.inf if again is None else distance(again, in_place)
        return distance(forked, in_place) <= NOISE_MARGIN * noise

    def _last_step(self, contexts: list[list[int]]) -> torch.Tensor | None:
        """Ask for each in turn, from an empty cache. The last row, if that took just one token."""
        self._engine.call(self._engine.clear_kv)
        for context in contexts:
            before = self._engine.count_work().tokens_computed
            (row,) = self._rows([context])
        return row if self._engine.count_work().tokens_computed == before + 1 else None

    def _tokens(self, count: int) -> list[int]:
        return list(self._rng.choice(self._alphabet, count).tolist())

    def _children(self, parent: list[int]) -> list[list[int]]:
        return [[*parent, token] for token in self._alphabet[:2].tolist()]

    def _with_other_tail(self, context: list[int]) -> list[int]:
        """The context with other tokens just before its last."""
        following = dict(
            zip(self._alphabet.tolist(), np.roll(self._alphabet, 1).tolist(), strict=True)
        )
        tail = [following[token] for token in context[-1 - _TAIL : -1]]
        return [*context[: -1 - _TAIL], *tail, context[-1]]

    def _rows(self, contexts: list[list[int]], isolated: bool = False) -> list[torch.Tensor]:
        return self._batcher.ask_sync(
            [Query(Tokens.from_ids(ids), None, ROW) for ids in contexts], isolated=isolated
        )
