"""The reductions that run beside the logits, against one query at a time."""

import numpy as np
import pytest
import torch

from genlm.backend.llm._batch import Step
from genlm.backend.llm._reduce.ops import (
    ROW,
    Analyze,
    Chosen,
    Draw,
    Hidden,
    Rows,
    Score,
    Top,
    floats,
)
from genlm.backend.llm._reduce.reduce import Reduction
from genlm.backend.llm._reduce.transfer import wait_for
from genlm.backend.llm._tokens import pack

from ..support.probes import Counting

WIDTH = 203


def every_kind(n):
    """Ops that differ in all their settings from one `n` to the next."""
    mask = np.packbits(np.random.default_rng(n).random(WIDTH) < 0.5, bitorder="little").tobytes()
    ops = [
        ROW,
        Score(pack([n % WIDTH])),
        Top(1 + n % 7),
        Chosen(pack([n % WIDTH] * (n % 4))),
        Analyze(pack([n % WIDTH]), n % 3),
        Hidden(),
        Draw(1, 0, 1, 0, None),
    ]
    masked = [
        Draw(0.5 + n / 100, n % 9, 1 - n % 5 / 10, n % 3 / 10, None),
        Draw(0, 0, 1, 0, None),
        Draw(1, 0, 1, 0, pack([n % 7]) + np.float32(n).tobytes()),
    ]
    return [(op, None, n) for op in ops] + [(op, mask, n) for op in masked]


def reduce(logprobs, queries):
    """Each query is an op, a mask and a seed. Query `i` reads row `i`, or else the last row."""
    entries = [(i, *query, min(i, len(logprobs) - 1), 1, 0) for i, query in enumerate(queries)]
    reduction = Reduction(Rows(logprobs, logprobs.exp), Step(*zip(*entries, strict=True)))
    wait_for(logprobs.device)
    return list(map(floats, reduction.answers().values))


def random_rows(count, device):
    logits = torch.randn(count, WIDTH, generator=torch.Generator().manual_seed(0))
    return logits.log_softmax(-1).to(device)


def test_a_batch_gives_what_each_query_gives_alone(device):
    ops = [op for n in range(9) for op in every_kind(n)]
    logprobs = random_rows(len(ops), device)
    for row, (op, values) in enumerate(zip(ops, reduce(logprobs, ops), strict=True)):
        assert values == pytest.approx(reduce(logprobs[row : row + 1], [op])[0], abs=1e-5)


def test_tensor_operations_do_not_grow_with_the_number_of_queries(device):
    counts = []
    for size in (3, 300):
        ops = [op for n in range(size) for op in every_kind(n)]
        logprobs = random_rows(len(ops), device)
        with Counting() as mode:
            reduce(logprobs, ops)
        counts.append(mode.count)
    assert counts[0] == counts[1] > 0


@pytest.mark.parametrize("make", [Top, lambda k: Analyze(pack([7]), k)], ids=["top", "analyze"])
def test_a_large_k_costs_the_other_queries_nothing(make, device):
    logprobs, ks = random_rows(1, device), [1] * 100 + [WIDTH, 15, 16, 31, 32]
    ops = [(make(k), None, 0) for k in ks]
    with Counting() as mode:
        answers = reduce(logprobs, ops)
    assert mode.largest <= len(ks) * WIDTH
    for k, answer in zip(ks, answers, strict=True):
        assert answer[-2 * k :: 2].tolist() == logprobs[0].topk(k).indices.tolist()


def test_many_draws_from_one_row_take_bounded_memory():
    logprobs = torch.zeros(1, 50_000).log_softmax(-1)
    with Counting() as mode:
        reduce(logprobs, [(Draw(1, 0, 1, 0, None), None, 0)] * 200)
    assert mode.largest < 1 << 23


def test_one_whole_row_does_not_keep_all_the_rows_of_its_chunk():
    row, *_ = reduce(random_rows(50, "cpu"), [(ROW, None, 0)] + [(Top(1), None, 0)] * 49)
    assert row.base.base is None and row.base.nbytes == 4 * WIDTH
