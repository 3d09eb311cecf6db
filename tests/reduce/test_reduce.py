"""The reductions that run beside the logits, against one query at a time."""

import numpy as np
import pytest
import torch

from genlm.backend.llm._reduce.ops import ROW, Analyze, Chosen, Draw, Hidden, Rows, Score, Top
from genlm.backend.llm._reduce.reduce import Reduction, find_picks, gather_parts
from genlm.backend.llm._schedule.jobs import Piece, Query, make_job, merge_jobs
from genlm.backend.llm._tokens import pack

from ..support.prefixes import tokens_of
from ..support.probes import Counting

WIDTH = 203


def every_kind(n):
    """Ops that differ in all their settings from one `n` to the next."""
    mask = np.packbits(np.random.default_rng(n).random(WIDTH) < 0.5, bitorder="little").tobytes()
    return [
        ROW,
        Score(pack([n % WIDTH])),
        Top(1 + n % 7),
        Chosen(pack([n % WIDTH] * (n % 4))),
        Analyze(pack([n % WIDTH]), n % 3),
        Hidden(),
        Draw(mask, (n, 0, 0), 0.5 + n / 100, n % 9, 1 - n % 5 / 10, n % 3 / 10, None),
        Draw(mask, None, 0, 0, 1, 0, None),
        Draw(mask, (n, 0, 0), 1, 0, 1, 0, pack([n % 7]) + np.float32(n).tobytes()),
        Draw(None, (n, 0, 0), 1, 0, 1, 0, None),
    ]


def reduce(logprobs, ops):
    """Op `i` reads row `i`, or the last row if there are fewer."""
    jobs = [make_job(i, Query(tokens_of([0]), None, op)) for i, op in enumerate(ops)]
    pieces = [Piece(job, 0, 1) for job in merge_jobs(jobs[len(logprobs) - 1 :])]
    pieces[:0] = [Piece(job, 0, 1) for job in jobs[: len(logprobs) - 1]]
    parts, _ = gather_parts([Reduction(Rows(logprobs, logprobs.exp), find_picks(pieces))])
    return [part.values for part in sorted(parts, key=lambda part: part.read_id)]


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
    ops = list(map(make, ks))
    with Counting() as mode:
        answers = reduce(logprobs, ops)
    assert mode.largest <= len(ks) * WIDTH
    for k, answer in zip(ks, answers, strict=True):
        assert answer[-2 * k :: 2].tolist() == logprobs[0].topk(k).indices.tolist()


def test_many_draws_from_one_row_take_bounded_memory():
    logprobs = torch.zeros(1, 50_000).log_softmax(-1)
    with Counting() as mode:
        reduce(logprobs, [Draw(None, None, 1, 0, 1, 0, None)] * 200)
    assert mode.largest < 1 << 23


def test_one_whole_row_does_not_keep_all_the_rows_of_its_chunk():
    row, *_ = reduce(random_rows(50, "cpu"), [ROW] + [Top(1)] * 49)
    assert row.base.base.untyped_storage().nbytes() == 4 * WIDTH
