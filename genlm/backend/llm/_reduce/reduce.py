"""Turns a step's logits into answers, on the device that holds the logits.

Only the answers are copied to the host, and the host waits for the device once in a step.
"""

import functools
import itertools
import math
import operator
from collections import defaultdict
from collections.abc import Container, Hashable, Iterable, Mapping
from typing import Any

import msgspec
import numpy as np
import torch
from numpy.typing import NDArray

from .._batch import Answer, Answers, Step
from ..errors import NonFiniteError
from .ops import Drawing, Hidden, Op, Row, Rows, per_op
from .transfer import start_download, upload

Indices = NDArray[np.int64]
AnyStep = Step[Op[object]]
Draws = tuple[AnyStep, torch.Tensor]  # queries that draw, and their values on the device

_kind = operator.attrgetter("kind")


def normalise(logits: torch.Tensor, width: int, out: torch.Tensor | None = None) -> torch.Tensor:
    """The float32 log-softmax of the first `width` columns. Missing columns count as -inf."""
    if (missing := width - logits.shape[1]) > 0:
        logits = torch.nn.functional.pad(logits, (0, missing), value=-torch.inf)
    return torch.log_softmax((logits[:, :width] if missing else logits).float(), dim=-1, out=out)


def with_dead_ends(rows: Rows, logits: torch.Tensor) -> Rows:
    """Mark the rows whose logits are all -inf, and replace the NaN that `normalise` made of them.

    This waits for the device, so it is used only for logits from a user's own function.
    """
    if not rows.logprobs[:, 0].isnan().any():
        return rows
    dead = (logits[:, : rows.logprobs.shape[1]].float() == -torch.inf).all(1, keepdim=True)
    return rows._replace(logprobs=rows.logprobs.masked_fill_(dead, -torch.inf), dead=dead)


def with_masks(step: AnyStep, masks: Mapping[int, bytes]) -> AnyStep:
    """Return the step with the masks that grammars have made, which are given by query id."""
    if not masks:
        return step
    return msgspec.structs.replace(step, masks=list(map(masks.get, step.ids, step.masks)))


class Reduction:
    """Computes a step's answers from its rows, and starts to copy them to the host.

    Queries whose ids are in `elsewhere` get empty answers: their rows go through shared memory.
    """

    def __init__(self, rows: Rows, step: AnyStep, elsewhere: Container[int] = ()) -> None:
        self.device, self._step = rows.logprobs.device, step
        kinds = per_op(_kind, step.ops)
        if Hidden in kinds:
            rows = rows._replace(hidden=functools.cache(rows.hidden))
        by_kind: defaultdict[Hashable, list[int]] = defaultdict(list)
        # In this order, consecutive rows need no copy.
        wanted = [index for index, query_id in enumerate(step.ids) if query_id not in elsewhere]
        for index in sorted(wanted, key=step.rows.__getitem__):
            by_kind[kinds[index]].append(index)
        # A log-softmax turns any NaN or overflow into a whole row of NaN, so one column tells.
        self._first_column = start_download(rows.logprobs[:, 0].clone())
        # For each kind: the indices of its queries, how many values each has, and those values.
        self._kinds: list[tuple[list[int], list[int], torch.Tensor]] = []
        self.draws: list[Draws] = []
        for indices in by_kind.values():
            some = step.take(indices)
            values = some.ops[0].compute(rows, some)
            widths = per_op(operator.methodcaller("values_per_row", rows), some.ops)
            counts = list(map(operator.mul, widths, some.sizes))
            self._kinds.append((indices, counts, start_download(values)))
            if isinstance(some.ops[0], Drawing):
                self.draws.append((some, values))

    def answers(self) -> Answers[Answer]:
        """Return each query's values, in the step's order. Call `wait_for(device)` first.

        A query that has met a row of NaN also has an error.
        """
        step = self._step
        answers: Answers[Answer] = Answers(list(step.ids), [b""] * len(step.ids))
        for indices, counts, tensor in self._kinds:
            # Whole rows stay arrays, which torch can read where they lie.
            is_row, flat = type(step.ops[indices[0]]) is Row, tensor.numpy()
            data, unit = (flat, 1) if is_row else (flat.tobytes(), flat.itemsize)
            edges = [unit * edge for edge in itertools.accumulate(counts, initial=0)]
            for index, low, high in zip(indices, edges, edges[1:], strict=False):
                part: Any = data[low:high]
                answers.values[index] = part.copy() if is_row else part
        if any(is_nan := list(map(math.isnan, self._first_column.numpy().tolist()))):
            for query_id, row, size in zip(step.ids, step.rows, step.sizes, strict=True):
                if any(is_nan[row : row + size]):
                    answers.errors[query_id] = NonFiniteError()
        return answers


def drawn_tokens(draws: Iterable[Draws], ids: Iterable[int]) -> torch.Tensor | None:
    """The last token that each of these queries draws, or -1, as floats that stay on the device.

    A query that is not among the `draws` gets the first token, which only makes a useless guess.
    The result is None if there are no draws.
    """
    places: dict[int, int] = {}  # by id: the index of its last draw, among all
    tables, before = [], 0
    for step, values in draws:
        ends = list(itertools.accumulate(step.sizes, initial=before - 1))[1:]
        places.update(zip(step.ids, ends, strict=True))
        tables.append(values)
        before = ends[-1] + 1
    if not tables:
        return None
    table = tables[0] if len(tables) == 1 else torch.cat(tables)
    cells = np.array([4 * places.get(i, 0) for i in ids])
    return table.index_select(0, upload(cells, table.device))
