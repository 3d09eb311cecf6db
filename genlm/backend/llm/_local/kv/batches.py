"""The plainer paths: ordinary batches of contexts of equal length, so nothing is padded."""

from collections import defaultdict
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import numpy as np

from ..._seam.engine import Work
from ..._seam.jobs import unpack
from ..network import Network
from .states import State, StateStore, join_states, split_cache
from .strategy import Ask, Chunks, Path, in_chunks
from .tree import common_length

_WORTH_A_PASS = 8  # tokens that a stop to take a snapshot must stand to save


class _Cursor(NamedTuple):
    ask: Ask
    done: int
    state: State | None
    stops: list[int]  # ascending, ending with the ask's length


class _Batch(NamedTuple):
    start: int
    stop: int
    lanes: list[list[_Cursor]]  # the cursors of a lane agree up to `stop`


def _run(
    network: Network, batch: _Batch, work: Work, start: int | None, cache: Any
) -> tuple[Chunks, Any]:
    asks = [lane[0].ask for lane in batch.lanes]
    tokens = np.stack([unpack(ask.tokens(batch.start, batch.stop)) for ask in asks])
    wanted = []
    for index, lane in enumerate(batch.lanes):
        offset = index * tokens.shape[1] - batch.start
        for cursor in lane:
            first = max(cursor.ask.first, batch.start)
            wanted.append((cursor.ask.job, first, np.arange(first, batch.stop) + offset))
    rows, spans = in_chunks(wanted, network.num_embeddings)
    work.forward_steps += 1
    work.tokens_computed += tokens.size
    adapter_id = asks[0].job.adapter_id
    logits, cache = network.run_batch(tokens.astype(np.int64), adapter_id, rows, start, cache)
    return zip(logits, spans, strict=True), cache


def _batches(cursors: list[_Cursor], step_size: int, budget: int) -> Iterator[_Batch]:
    groups: dict[tuple[int, int, int, Hashable], dict[bytes, list[_Cursor]]] = {}
    for cursor in cursors:
        ask, done, state, stops = cursor
        key = (done, stops[0], ask.job.adapter_id, state and state.layout)
        groups.setdefault(key, defaultdict(list))[ask.tokens(0, stops[0])].append(cursor)
    for (start, stop, _, _), by_tokens in groups.items():
        lanes = list(by_tokens.values())
        size = step_size // (stop - start)
        if (state := lanes[0][0].state) is not None:  # a batch is a copy of its states
            size = min(size, budget // (2 * state.nbytes))
        size = max(size, 1)
        for index in range(0, len(lanes), size):
            yield _Batch(start, stop, lanes[index : index + size])


class RecomputePath(Path):
    """Keeps nothing. Unless the model is `causal`, each row takes a pass over its own prefix."""

    name = "recompute"

    def __init__(self, network: Network, step_size: int, causal: bool) -> None:
        self.max_length = network.max_context_length
        self._network = network
        self._step_size = step_size
        self._causal = causal

    def forward(self, asks: list[Ask], work: Work) -> Chunks:
        if not self._causal:
            asks = [Ask(a.job, p, p + 1) for a in asks for p in range(a.first, a.length)]
        cursors = [_Cursor(ask, 0, None, [ask.length]) for ask in asks]
        for batch in _batches(cursors, self._step_size, 0):
            yield from _run(self._network, batch, work, None, None)[0]

    def clear(self) -> None:
        pass

    def drop(self, adapter_id: int) -> None:
        pass


class SnapshotPath(Path):
    """Resumes from a copy of the model's own cache, kept for each context that was asked for.

    Some recurrent models resume rightly only `one_by_one`, a token per pass.
    """

    name = "snapshot"

    def __init__(self, network: Network, budget: int, step_size: int, one_by_one: bool) -> None:
        self.max_length = network.max_context_length
        self.store = StateStore(budget)
        self._network = network
        self._step_size = step_size
        self._one_by_one = one_by_one

    def forward(self, asks: list[Ask], work: Work) -> Chunks:
        before = work.tokens_computed
        cursors = [self._cursor(ask, asks[max(i - 1, 0) : i + 2]) for i, ask in enumerate(asks)]
        # Depth first, so that few unfinished contexts hold a state at a time.
        stack = list(_batches(cursors, self._step_size, self.store.budget))
        del cursors
        while stack:
            batch = stack.pop()
            states = [lane[0].state for lane in batch.lanes if lane[0].state is not None]
            cache = join_states(self._network, states) if states else None
            chunks, cache = _run(self._network, batch, work, batch.start, cache)
            yield from chunks
            unfinished = []
            for lane, state in zip(batch.lanes, split_cache(self._network, cache), strict=True):
                ask = lane[0].ask
                favoured = any(c.ask.job.favoured and batch.stop >= c.ask.first for c in lane)
                self.store.put(ask.job.adapter_id, ask.tokens(0, batch.stop), state, favoured)
                self.peak_bytes = max(self.peak_bytes, self.store.nbytes)
                unfinished += [
                    _Cursor(c.ask, batch.stop, state, c.stops[1:]) for c in lane if c.stops[1:]
                ]
            stack += _batches(unfinished, self._step_size, self.store.budget)
        work.tokens_reused += sum(ask.length for ask in asks) - (work.tokens_computed - before)

    def clear(self) -> None:
        self.store.clear()

    def drop(self, adapter_id: int) -> None:
        self.store.drop(adapter_id)

    def _cursor(self, ask: Ask, neighbours: list[Ask]) -> _Cursor:
        job, first, length = ask
        done, state = self.store.longest(job.adapter_id, ask.tokens(0, first))
        if self._one_by_one:
            if state is not None and length - done <= _WORTH_A_PASS:
                return _Cursor(ask, done, state, list(range(done + 1, length + 1)))
            return _Cursor(ask, 0, None, [length])
        # A state can't be rewound, so stop where another context is likely to branch off.
        forks = {
            min(first, common_length(job.tokens, other.job.tokens))
            for other in neighbours
            if other.job is not job and other.job.adapter_id == job.adapter_id
        }
        if job.favoured or first < length - 1:
            forks.add(first)
        stops = {fork for fork in forks if fork - done >= _WORTH_A_PASS}
        stops.update(range(done + self._step_size, length, self._step_size), [length])
        return _Cursor(ask, done, state, sorted(stops))
