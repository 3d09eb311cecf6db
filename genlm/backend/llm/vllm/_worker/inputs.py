"""Puts images and soft prompts into the steps whose contexts have their ids.

The runner never sees such an id, but token 0 in its place. A step that computes one runs
uncompiled, and there the embedding layer's result is overwritten. M-RoPE's positions are moved in
the runner's own buffer, so the steps after an image run as fast as those of text.
"""

import bisect
import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from ..._inputs import FIRST_INPUT_ID, Input
from ..._reduce.transfer import upload
from .._internals import inputs as internals
from .._internals.core import SchedulerOutput, scheduled_ranges
from .._tensor_pieces import TensorInbox
from .two_way import Span, TwoWayAttention

if TYPE_CHECKING:
    from vllm.v1.worker.gpu_worker import Worker

Outcome = tuple[str | None, object]  # why a call failed, or else its result


def outcome_of(call: Callable[[], object]) -> Outcome:
    try:
        with torch.inference_mode():
            return None, call()
    except Exception as error:  # noqa: BLE001 - raised in a worker, it would end the engine
        return str(error) if type(error) is ValueError else repr(error), None


class _Run(NamedTuple):
    """Positions of a context that hold consecutive ids of one input."""

    start: int
    end: int
    input: Input
    offset: int  # of the first, within the input
    shift: int  # for M-RoPE: the position of a token after them, less its index


class WorkerInputs:
    """A worker has this from the first input on. It keeps the embeddings in the host's memory.

    Args:
        worker: One whose engine has started.
        inbox: Where inputs arrive.
        scale: What transformers multiplies a row of the embedding table by, for `inputs_embeds`.
    """

    def __init__(self, worker: "Worker", inbox: TensorInbox, scale: float) -> None:
        self._hooks, self._inbox = internals.RunnerHooks(worker), inbox
        self._dtype = worker.vllm_config.model_config.dtype
        self._layer, self._table = self._hooks.embedding_layer()
        # Under vLLM's fallback, the table is of transformers' class, and has applied its own scale.
        is_scaled = hasattr(self._table, "embed_scale")
        self._scale = 1.0 if is_scaled else torch.tensor(scale, dtype=self._dtype).item()
        self._two_way: TwoWayAttention | None = None
        self._held: list[Input] = []  # in the order of their ids
        self._runs: dict[str, tuple[_Run, ...]] = {}  # by request id, unless it has none
        self._is_on_trial = True

    def end_trials(self) -> None:
        """From now on a step that leaves its inputs out is an error, since nobody checks it."""
        self._is_on_trial = False

    def allow_two_way(self, block_size: int) -> None:
        self._two_way = TwoWayAttention(self._hooks, block_size)

    def embed(self, tokens: Sequence[int]) -> list[list[float]]:
        """The embeddings that an input would have in place of these tokens."""
        if self._table is None:
            return []
        ids = torch.tensor(tokens, device=next(self._table.parameters()).device)
        rows: list[list[float]] = (self._table(ids).float() * self._scale).tolist()
        return rows

    def add(self, inputs: Sequence[tuple[int, bool]]) -> None:
        """Hold inputs from the inbox, given each one's first id and whether it is two-way."""
        tensors, axes = self._inbox.take(-inputs[0][0]), self._hooks.axes
        for start, is_two_way in inputs:
            embeddings, positions = tensors[f"{start}"], tensors.get(f"{start}.positions")
            if positions is not None and len(positions) != axes:
                raise ValueError(f"its positions have {axes} axes, not {len(positions)}")
            ids = range(start, start + len(embeddings))
            rows = (embeddings.float() / self._scale).to(self._dtype)
            held = Input(ids, rows, None if positions is None else positions.numpy(), is_two_way)
            bisect.insort(self._held, held, key=_first_id)

    def remove(self, start: int) -> None:
        self._inbox.take(-start)  # in case its transfer was interrupted
        if (held := self._find(start)) is not None:
            self._held.remove(held)

    @contextlib.contextmanager
    def in_step(
        self, step: SchedulerOutput, next_tokens: list[int] | None
    ) -> Iterator[list[int] | None]:
        """Surrounds a step's launch. It gives the `next_tokens` that the runner may see."""
        for request_id in step.finished_req_ids:
            self._runs.pop(request_id, None)
        self._take_new_requests(step)
        if next_tokens and max(next_tokens) >= FIRST_INPUT_ID:
            next_tokens = self._take_next_tokens(step, next_tokens)
        with contextlib.ExitStack() as stack:
            if self._runs and step.num_scheduled_tokens:
                self._hook(stack, step)
            yield next_tokens

    def _take_new_requests(self, step: SchedulerOutput) -> None:
        found: dict[bytes, tuple[_Run, ...]] = {}  # forks have the same
        for request, ids in internals.new_requests(step):
            if len(places := np.flatnonzero(is_input := ids >= FIRST_INPUT_ID)):
                if (key := ids[: places[-1] + 1].tobytes()) not in found:
                    found[key] = tuple(self._find_runs(ids, places, 0, 0))
                if found[key]:
                    self._runs[request.req_id] = found[key]
                internals.set_tokens(request, np.where(is_input, 0, ids))

    def _take_next_tokens(self, step: SchedulerOutput, tokens: list[int]) -> list[int]:
        cached = step.scheduled_cached_reqs
        places = zip(cached.req_ids, cached.num_computed_tokens, tokens, strict=False)
        for request_id, at, token in places:
            if token >= FIRST_INPUT_ID:
                runs = self._runs.get(request_id, ())
                shift = runs[-1].shift if runs else 0
                if runs := (*runs, *self._find_runs(np.array([token]), [0], at, shift)):
                    self._runs[request_id] = runs
        return [token if token < FIRST_INPUT_ID else 0 for token in tokens]

    def _find(self, token: int) -> Input | None:
        index = bisect.bisect(self._held, token, key=_first_id) - 1
        return self._held[index] if index >= 0 and token in self._held[index].ids else None

    def _find_runs(
        self,
        ids: NDArray[np.integer],
        places: Sequence[int] | NDArray[np.intp],
        base: int,
        shift: int,
    ) -> Iterator[_Run]:
        """The runs at these `places` of `ids`, which start at position `base` of a context."""
        index = 0
        while index < len(places):
            at, length = int(places[index]), 1
            # A cancelled query's last step may come after its input has gone. Nobody reads it.
            if (held := self._find(token := int(ids[at]))) is not None:
                rest = ids[at : at + held.ids.stop - token]
                length = int((rest != np.arange(token, token + len(rest))).argmax()) or len(rest)
                if held.positions is not None:
                    shift += int(held.positions.max()) + 1 - len(held.ids)
                yield _Run(base + at, base + at + length, held, token - held.ids.start, shift)
            index += length

    def _hook(self, stack: contextlib.ExitStack, step: SchedulerOutput) -> None:
        """Until the stack ends, have the runner and the model take in this step's inputs."""
        ranges = {i: (start, end) for i, start, end in scheduled_ranges(step) if i in self._runs}
        computed = [
            (request_id, run, max(start, run.start), min(end, run.end))
            for request_id, (start, end) in ranges.items()
            if self._runs[request_id][-1].end > start
            for run in self._runs[request_id]
            if run.start < end and run.end > start
        ]
        if not computed and self._hooks.axes == 1:
            return
        tables = {new.req_id: new.block_ids for new in step.scheduled_new_reqs}
        origins: dict[str, int] = {}  # by request: a token's place in the step, less its index
        spans: list[Span] = []
        unwritten = computed.copy() if self._layer is not None else []

        def on_batch(request_ids: Sequence[str], positions: torch.Tensor | None) -> None:
            if not origins:
                lengths = map(step.num_scheduled_tokens.__getitem__, request_ids)
                cells = zip(request_ids, itertools.accumulate(lengths, initial=0), strict=False)
                origins.update({i: cell - ranges[i][0] for i, cell in cells if i in ranges})
                spans.extend(
                    Span(origins[i] + start, start, end, tables[i])
                    for i, run, start, end in computed
                    if run.input.is_two_way and i in tables  # one token alone needs nothing
                )
            if positions is not None:
                moves = np.zeros((len(positions), step.total_num_scheduled_tokens), np.int64)
                for i, (start, end) in ranges.items():
                    _fill_moves(moves[:, origins[i] + start :], self._runs[i], start, end)
                positions[:, : moves.shape[1]] += upload(moves, positions.device)

        def overwrite(embeddings: torch.Tensor, *_: object) -> None:
            if embeddings.shape[-2] < step.total_num_scheduled_tokens:
                return  # the model splits a step in some way
            unwritten.clear()
            for i, run, start, end in computed:
                rows = run.input.embeddings[run.offset + start - run.start :][: end - start]
                target = embeddings[..., origins[i] + start : origins[i] + end, :]
                target.copy_(rows, non_blocking=True)

        def check(failure: type[BaseException] | None, *_: object) -> None:
            if unwritten and not (failure or self._is_on_trial):
                raise RuntimeError(
                    "the model bypassed its embedding layer in a step of "
                    f"{step.total_num_scheduled_tokens} tokens, so it cannot take images or "
                    "embeddings on vLLM; load it with backend='hf'"
                )

        stack.push(check)
        stack.enter_context(self._hooks.watching_batch(on_batch))
        if computed:
            stack.enter_context(self._hooks.uncompiled())
            if self._layer is not None:
                stack.enter_context(internals.after_each_call(self._layer, "forward", overwrite))
            if self._two_way and any(run.input.is_two_way for _, run, _, _ in computed):
                stack.enter_context(self._two_way.applied_to(spans))


def _first_id(held: Input) -> int:
    return held.ids.start


def _fill_moves(moves: NDArray[np.int64], runs: Sequence[_Run], start: int, end: int) -> None:
    """Write how far M-RoPE puts a context's tokens from their indices, from `start` to `end`."""
    if runs[-1].end <= start:
        moves[:, : end - start] = runs[-1].shift
        return
    whole, shift = np.zeros((len(moves), max(end, runs[-1].end)), np.int64), 0
    for run in runs:
        if run.input.positions is not None:
            own = run.input.positions - np.arange(len(run.input.ids))
            whole[:, run.start : run.end] = shift + own[:, run.offset :][:, : run.end - run.start]
            whole[:, run.end :] = shift = run.shift
    moves[:, : end - start] = whole[:, start:end]
