"""Starts an engine, and checks its shortcuts against recomputation before anyone relies on them."""

import contextlib
import itertools
import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

import numpy as np
import torch
from numpy.typing import NDArray

from ..._batch import Batch
from ..._calls.batcher import Batcher
from ..._calls.options import Options
from ..._calls.rounding import (
    NOISE_MARGIN,
    Precision,
    distance,
    equal_up_to_rounding,
    passes,
    rounding_limit,
)
from ..._reduce.ops import ROW, Draw, Generate, Op, Score
from ..._schedule.row_cache import default_capacity
from ..._tokens import Tokens, pack
from ...errors import BackendError, EngineDeadError, EngineStartError, NonFiniteError
from .._messages import KEY
from .dtypes import precision_of
from .engine import VllmEngine
from .launch import Launch
from .links import Note

T = TypeVar("T")

_TAIL = 5
_LONG = 160  # some models keep only the last 128 hidden states of a prefill
_ALPHABET = 8  # few distinct tokens, so that one with a broken embedding is seldom among them
_ATTEMPTS = 3  # at finding tokens whose rows are not NaN
_PLAIN = 1e6, 0, 1.0, 0.0, None  # a draw's settings, by which all allowed tokens are as likely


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
    may_overlap: bool = True,
) -> VllmEngine:
    """Start an engine, and give up any shortcut that fails its check, if need be in another."""
    most, cache_size = default_capacity(width), options.cache_size
    cached_rows = most if cache_size is None else cache_size if cache_size <= most else None
    with contextlib.ExitStack() as on_failure:
        launch = Launch(model_name, opts, why_by_block, join_seconds)
        on_failure.callback(launch.close)
        engine = VllmEngine(launch, width)
        on_failure.callback(engine.close)
        on_failure.callback(launch.further_hosts.close, Note("end", "the start-up check failed"))
        by_token = is_overlapping = False
        try:
            engine.connect(shared_memory, cached_rows, options.device)
            by_token = engine.report.why_by_block is None
            for _ in engine.each_rank():
                _check(engine, width)
            if may_overlap and launch.llm.vllm_config.additional_config[KEY]["overlaps"]:
                is_overlapping = True
                _overlap_if_right(engine, width)
        except (_WrongForksError, EngineDeadError) as error:
            if not (by_token and launch.further_hosts.may_restart):
                raise EngineStartError(f"vLLM failed its start-up check: {error}") from error
            if is_overlapping:
                may_overlap = False
                _warn_of_no_overlap(launch.cause() or error)
            else:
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
        model_name, opts, width, why_by_block, shared_memory, options, join_seconds, may_overlap
    )


def _overlap_if_right(engine: VllmEngine, width: int) -> None:
    if engine.allow_overlap(True):
        check = _StartUpCheck.guesses_are_right
        verdicts = [_passes(engine, width, check) for _ in engine.each_rank()]
        engine.call(engine.clear_kv)
        if not engine.allow_overlap(all(verdicts)):  # this also forgets the check's traffic
            _warn_of_no_overlap("a row that was computed ahead disagreed with a recomputed one")


def _warn_of_no_overlap(cause: object) -> None:
    warnings.warn(f"steps do not overlap, since that failed at start-up: {cause}", stacklevel=1)


def _passes(engine: VllmEngine, width: int, check: Callable[["_StartUpCheck"], bool]) -> bool:
    seeds = itertools.count()

    def trial() -> bool:
        for _ in range(_ATTEMPTS):
            try:
                return check(_StartUpCheck(engine, width, next(seeds)))
            except NonFiniteError as error:
                failure = error
        raise EngineStartError(f"every context that was tried failed: {failure}") from failure

    engine.call(engine.clear_kv)
    return passes(trial)


def _check(engine: VllmEngine, width: int) -> None:
    if not _passes(engine, width, _StartUpCheck.inner_rows_are_right):
        raise EngineStartError(
            "this vLLM gives wrong rows for the positions inside a sequence, or the model's "
            "attention is not causal"
        )
    if not _passes(engine, width, _StartUpCheck.forks_are_right):
        raise _WrongForksError("a forked row disagreed with a recomputed one")
    if engine.report.why_by_block is None and not _passes(
        engine, width, _StartUpCheck.copies_are_whole
    ):
        raise _WrongForksError("a fork at the end of a block lost some of its KV state")
    engine.call(engine.clear_kv)


class _StartUpCheck:
    """Asks an engine for the same rows in different ways, with tokens that a seed picks."""

    def __init__(self, engine: VllmEngine, width: int, seed: int) -> None:
        self._engine, self._width = engine, width
        self._precision = precision_of(engine.launch.llm.vllm_config)
        self._batcher = Batcher(engine, width, 0)
        self._rng = np.random.default_rng(seed)
        ids = min(width, engine.info.num_embeddings)
        self._alphabet = self._rng.choice(ids, min(_ALPHABET, ids), replace=False)

    def inner_rows_are_right(self) -> bool:
        """Read an early row of a long sequence, as a score does."""
        sequence = self._tokens(min(_LONG, self._engine.info.max_context_length))
        head, rest = sequence[:_TAIL], [*sequence[_TAIL:], sequence[0]]
        inner, _ = self._ask([head, sequence], [ROW, Score(pack(rest))])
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
        return self._agree([*self._rows(children), *extended], [*children, parent])

    def guesses_are_right(self) -> bool:
        """Run ahead over the end of a block: in draws that fork, and in a generation.

        A generation launches its steps back to back, which is when a buffer may be reused too soon.
        """
        report, longest = self._engine.report, self._engine.info.max_context_length
        if (length := min(max(report.block_size - 2, _TAIL), longest - 2 * _TAIL)) < 1:
            return True
        self._engine.allow_overlap(True)  # so that earlier trials have used up no credit
        parent, (first, second) = self._tokens(length), self._alphabet[:2].tolist()
        contexts = [parent, parent]
        for tokens in (first, second), (second, first):
            self._ask(contexts, [Draw(*_PLAIN)] * 2, [self._mask([token]) for token in tokens])
            contexts = [[*ids, token] for ids, token in zip(contexts, tokens, strict=True)]
        ops = [Generate(*_PLAIN, _TAIL, b"", ())] * 2
        answers = self._ask(contexts, ops, [self._mask(self._alphabet)] * 2)
        if min(answer[:, 0].min() for answer in answers) < 0:  # the model rules these tokens out
            return True
        made = [
            ids + a[:, 0].astype(int).tolist() for ids, a in zip(contexts, answers, strict=True)
        ]
        return self._agree(self._rows(made), made)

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

    def _agree(self, rows: list[torch.Tensor], contexts: list[list[int]]) -> bool:
        """Whether these rows are those of the contexts when they share no KV."""
        recomputed = self._rows(contexts, isolated=True)
        (other,) = self._rows([self._with_other_tail(contexts[0])])
        error, contrast = max(map(distance, rows, recomputed)), distance(other, recomputed[0])
        if error <= rounding_limit(recomputed[0], self._precision, contrast=contrast):
            return True
        (alone,) = self._rows(contexts[:1], isolated=True)
        noise = distance(alone, recomputed[0])
        return error <= rounding_limit(recomputed[0], self._precision, noise, contrast)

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

    def _mask(self, ids: Sequence[int] | NDArray[np.int64]) -> bytes:
        return np.packbits(np.isin(np.arange(self._width), ids), bitorder="little").tobytes()

    def _rows(self, contexts: list[list[int]], isolated: bool = False) -> list[torch.Tensor]:
        return self._ask(contexts, [ROW] * len(contexts), isolated=isolated)

    def _ask(
        self,
        contexts: list[list[int]],
        ops: Sequence[Op[T]],
        masks: Sequence[bytes | None] = (),
        isolated: bool = False,
    ) -> list[T]:
        tokens = list(map(Tokens.from_ids, contexts))
        seeds = self._rng.integers(1 << 62, size=len(ops)).tolist()
        batch = Batch(tokens, [*ops], [*masks] or [None] * len(ops), seeds, None, isolated)
        return self._batcher.ask_sync(batch)
