"""The capture and its transport, driven as a worker drives them."""

import contextlib
import os
import resource
import stat
import weakref
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest
import torch

from genlm.backend.llm._batch import Step
from genlm.backend.llm._reduce.ops import ROW, Chosen, floats
from genlm.backend.llm._reduce.transfer import wait_for
from genlm.backend.llm._tokens import pack
from genlm.backend.llm.vllm import _shared_rows as shared_rows
from genlm.backend.llm.vllm._messages import KEY, Reading, StepPlan
from genlm.backend.llm.vllm._shared_rows import SharedRows
from genlm.backend.llm.vllm._worker.capture import GlobalLogprobsCapture, read

from ..support import assert_close
from ..support.probes import Counting

WIDTH = 11


@pytest.fixture
def shared():
    rows = SharedRows.create(8, WIDTH)
    rows.unlink()
    return rows


@pytest.fixture
def logits(device):
    return torch.randn(8, WIDTH + 5, generator=torch.Generator().manual_seed(0)).to(device)


def plan_of(buffers, ops=None):
    """Query `i` reads the last row of the request `str(i)`. `buffers` and `ops` are by id."""
    ops = dict.fromkeys(buffers, ROW) | (ops or {})
    step = Step(*zip(*[(i, op, None, 0, 0, 1, 0) for i, op in ops.items()], strict=True))
    return StepPlan(last=Reading(0, step, list(map(str, ops))), buffers=buffers)


def publishing(capture, shared, buffers, ops=None):
    capture.start_publishing(WIDTH, shared)
    capture.begin_step(plan_of(buffers, ops), {})
    return capture


def collect(capture):
    """The answers, or None if there are none."""
    capture.end_step()
    if torch.accelerator.is_available():
        torch.accelerator.synchronize()
    return read(capture.take_unread()).get(0)


def params(request_id):
    from vllm import SamplingParams

    return SamplingParams(extra_args={KEY: request_id} if request_id else None)


def assert_row(row, logits):
    assert_close(row, logits[:WIDTH].float().log_softmax(0).cpu(), 1e-6)


@pytest.mark.parametrize("pinned", [False, True])
@pytest.mark.parametrize("buffers", [(0, 1, 2), (5, 0, 7), (2, 1, 3)])
def test_whole_rows_go_to_their_buffers_and_the_rest_into_answers(shared, logits, buffers, pinned):
    if pinned:
        shared.pin(logits.device)
    by_id = dict(enumerate(buffers, 1))
    capture = publishing(GlobalLogprobsCapture(), shared, by_id, {4: Chosen(pack([2]))})
    capture.capture(logits[:4].bfloat16(), "1234")
    result = collect(capture)
    for row, buffer in enumerate(buffers):
        assert_row(shared.rows[buffer], logits[row].bfloat16())
    assert (result.ids, list(map(len, result.values))) == ([1, 2, 3, 4], [0, 0, 0, 4])
    expected = logits[3, :WIDTH].bfloat16().float().log_softmax(0)[2]
    assert_close(floats(result.values[3])[0], expected.cpu())
    assert not result.errors
    assert collect(capture) is None


def test_pinning_ends_with_the_memory_whose_address_the_next_may_take(logits):
    for row, pinned in enumerate([True, True, False, True]):
        shared = SharedRows.create(8, WIDTH)
        shared.unlink()
        if pinned:
            shared.pin(logits.device)
            assert shared._pinned == logits.is_cuda
        shared.write(logits[:, :WIDTH], {0: row})
        wait_for(logits.device)
        assert_close(shared.rows[0].copy(), logits[row, :WIDTH].cpu(), 0)
        del shared


@pytest.mark.parametrize("granted", [True, False])
def test_pinning_covers_all_slots_and_is_undone_while_they_are_still_mapped(granted, monkeypatch):
    """With a stand-in for CUDA's driver, since `pin` does nothing on a CPU."""
    shared, calls = SharedRows.create(8, WIDTH), []
    shared.unlink()
    address, memory = shared.rows.ctypes.data, weakref.ref(shared.rows)
    driver = SimpleNamespace(
        cudaError=SimpleNamespace(success=True),
        cudaHostRegister=lambda *arguments: calls.append(arguments) or granted,
        cudaHostUnregister=lambda address: calls.append((address, memory() is not None)),
    )
    monkeypatch.setattr(torch.cuda, "cudart", lambda: driver)
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    monkeypatch.setattr(torch, "zeros", Mock(side_effect=RuntimeError))
    shared.pin(torch.device("cuda"))
    assert calls.pop() == (address, 8 * WIDTH * 4, 0)
    assert shared._pinned == granted
    assert torch.zeros.called != granted  # or the model's next kernel would report the refusal
    assert not calls
    del shared
    assert calls == [(address, True)] * granted
    assert memory() is None


@pytest.mark.parametrize("order", [1, -1])
def test_a_step_of_whole_rows_takes_as_many_operations_for_two_as_for_eight(shared, logits, order):
    counts = []
    for size in (2, 8):
        capture = publishing(GlobalLogprobsCapture(), shared, {n: n for n in range(size)})
        with Counting() as mode:
            capture.capture(logits[:size], [str(n) for n in range(size)][::order])
            collect(capture)
        counts.append(mode.count)
        assert_row(shared.rows[size - 1], logits[size - 1 if order == 1 else 0])
    assert counts[0] == counts[1]


def test_warm_ups_and_partial_prefills_publish_nothing(shared, logits):
    capture = publishing(GlobalLogprobsCapture(), shared, {3: 1})
    capture.capture(logits[:3], [None, "2", "3"])
    assert collect(capture).ids == [3]
    assert not shared.rows[0].any()
    assert_row(shared.rows[1], logits[2])


def test_rows_that_are_nan_or_never_seen_are_reported(shared, logits):
    capture = publishing(GlobalLogprobsCapture(), shared, {n: n for n in range(3)})
    logits[0, 5], logits[1, 7] = torch.nan, torch.inf
    capture.capture(logits[:3], "012")
    assert list(collect(capture).errors) == [0, 1]
    publishing(capture, shared, {n: n for n in range(4)}).capture(logits[:3], "012")
    assert collect(capture) is None


def test_a_rank_that_does_not_publish_stays_silent(logits):
    capture = GlobalLogprobsCapture()
    capture.begin_step(plan_of({1: 0}), {})
    capture.capture(logits[:1], "1")
    assert collect(capture) is None


def test_without_shared_memory_rows_become_answers_and_gaps_are_impossible_tokens(logits):
    capture = publishing(GlobalLogprobsCapture(), None, {1: 0})
    capture.capture(logits[:1, :9], "1")
    expected = torch.cat([logits[0, :9].log_softmax(0).cpu(), torch.full((2,), -torch.inf)])
    assert_close(collect(capture).values[0], expected)


def test_runner_v1_rows_follow_removals_additions_and_moves(shared, logits):
    from vllm.v1.sample.logits_processor import BatchUpdate, MoveDirectionality

    from genlm.backend.llm.vllm._worker.capture_v1 import Capture

    config = SimpleNamespace(model_config=SimpleNamespace(logits_processors=["ours", "theirs"]))
    capture = Capture(config, torch.device("cpu"), False)
    publishing(capture, shared, {n: n for n in (2, 3, 6)})
    capture.update_state(BatchUpdate(4, [], [(n, params(str(n)), [], []) for n in range(4)], []))
    moves = [(3, 1, MoveDirectionality.UNIDIRECTIONAL), (0, 2, MoveDirectionality.SWAP)]
    capture.update_state(BatchUpdate(3, [1], [(0, params("6"), [], [])], moves))
    capture.update_state(None)
    assert torch.equal(capture.apply(logits[:3].clone()), logits[:3])
    collect(capture)
    for row, buffer in enumerate([2, 3, 6]):
        assert_row(shared.rows[buffer], logits[row])
    assert not shared.rows[:2].any()


def test_runner_v2_rows_follow_the_index_mapping(shared, logits):
    from genlm.backend.llm.vllm._worker.capture_v2 import Capture

    capture = publishing(Capture(None, None), shared, {1: 1, 5: 5})
    assert all(capture.add_request(index, params(str(index))) for index in (1, 2, 5))
    assert not capture.add_request(2, params(None))
    capture.apply(logits[:3], SimpleNamespace(idx_mapping_np=np.array([5, 2, 1])))
    collect(capture)
    assert_row(shared.rows[5], logits[0])
    assert_row(shared.rows[1], logits[2])
    assert not shared.rows[2].any()


def test_shared_memory_is_private_and_fully_claimed():
    rows = SharedRows.create(100, 1000)
    status = os.stat(rows.path)
    rows.unlink()
    assert stat.S_IMODE(status.st_mode) == 0o600
    assert status.st_blocks * 512 >= status.st_size


def test_too_little_shared_memory_is_noticed_at_once(tmp_path, monkeypatch):
    assert SharedRows.create(1 << 20, 1 << 24) is None
    monkeypatch.setattr(shared_rows, "_DIRECTORY", str(tmp_path / "missing"))
    assert SharedRows.create(1, 1) is None

    monkeypatch.setattr(shared_rows, "_DIRECTORY", str(tmp_path))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, limits[1]))  # claiming the pages fails
    try:
        assert SharedRows.create(1000, 1000) is None
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not list(tmp_path.iterdir())
