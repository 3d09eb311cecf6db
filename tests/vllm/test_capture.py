"""The capture and its transport, driven as a worker drives them."""

import os
import resource
import stat
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from genlm.backend.llm._remote import shared_rows
from genlm.backend.llm._remote.capture import GlobalLogprobsCapture
from genlm.backend.llm._remote.shared_rows import SharedRows
from genlm.backend.llm._remote.wire import KEY, Header, Ticket
from genlm.backend.llm._seam.jobs import ROW, Chosen, Read, pack
from genlm.backend.llm._seam.reduce import Download

from ..support import assert_close

WIDTH = 11


@pytest.fixture
def shared():
    rows = SharedRows.create(8, WIDTH)
    rows.unlink()
    return rows


@pytest.fixture
def logits():
    return torch.randn(8, WIDTH + 5, generator=torch.Generator().manual_seed(0))


def publishing(capture, shared):
    capture.start_publishing(WIDTH, shared)
    return capture


def ticket(serial, slot, stop=4, op=ROW):
    """For the row after four tokens, in a step that has computed `stop` of them."""
    header = Header(serial, {0: slot} if op is ROW else {})
    return Ticket(pack([1] * 4), 0, 3, [Read(0, 3, op)], header, 0, stop)


def params(a_ticket):
    from vllm import SamplingParams

    return SamplingParams(extra_args={KEY: a_ticket} if a_ticket else None)


def assert_published(shared, slot, serial, logits):
    assert_close(shared.read(slot, serial), logits[:WIDTH].float().log_softmax(0), 1e-6)


@pytest.mark.parametrize("slots", [(0, 1, 2, 3), (5, 0, 7, 2)])
def test_several_steps_before_a_read_lose_nothing(shared, logits, slots):
    capture = publishing(GlobalLogprobsCapture(), shared)
    capture.capture(logits[:2], [ticket(1, slots[0]), ticket(2, slots[1])])
    capture.capture(logits[2:4], [ticket(3, slots[2]), ticket(4, None, op=Chosen(pack([2])))])
    capture.capture(logits[4:5].bfloat16(), [ticket(5, slots[3])])
    (parcel,) = capture.collect()
    for slot, serial in zip(slots[:3], (1, 2, 3), strict=True):
        assert_published(shared, slot, serial, logits[serial - 1])
    assert_published(shared, slots[3], 5, logits[4].bfloat16())
    assert parcel.serial == 4
    assert_close(np.frombuffer(parcel.values, np.float32)[0], logits[3, :WIDTH].log_softmax(0)[2])
    assert capture.collect() == []


def test_warm_ups_and_partial_prefills_publish_nothing(shared, logits):
    capture = publishing(GlobalLogprobsCapture(), shared)
    capture.capture(logits[:1], [ticket(1, 0)])
    capture.capture(logits[1:4], [None, ticket(2, 0, stop=3), ticket(3, 1)])
    capture.capture(logits[4:6], [None, None])
    assert capture.collect() == []
    assert_published(shared, 0, 1, logits[0])
    assert_published(shared, 1, 3, logits[3])
    assert shared.read(0, 2) is None  # the slot's row is stale for that order


def test_a_rank_that_does_not_publish_stays_silent(logits):
    capture = GlobalLogprobsCapture()
    capture.capture(logits[:1], [ticket(1, 0)])
    assert capture.collect() == []


def test_without_shared_memory_rows_become_parcels_and_gaps_are_impossible_tokens(logits):
    capture = publishing(GlobalLogprobsCapture(), None)
    capture.capture(logits[:1, :9], [ticket(1, 0)])
    row = np.frombuffer(capture.collect()[0].values, np.float32).copy()
    assert_close(row, torch.cat([logits[0, :9].log_softmax(0), torch.full((2,), -torch.inf)]))


def test_runner_v1_rows_follow_removals_additions_and_moves(shared, logits):
    from vllm.v1.sample.logits_processor import BatchUpdate, MoveDirectionality

    from genlm.backend.llm.vllm._worker.capture_v1 import Capture

    config = SimpleNamespace(model_config=SimpleNamespace(logits_processors=["ours", "theirs"]))
    capture = publishing(Capture(config, torch.device("cpu"), False), shared)
    added = [(row, params(ticket(row + 1, row)), [], []) for row in range(4)]
    capture.update_state(BatchUpdate(4, [], added, []))
    moves = [(3, 1, MoveDirectionality.UNIDIRECTIONAL), (0, 2, MoveDirectionality.SWAP)]
    capture.update_state(BatchUpdate(3, [1], [(0, params(ticket(9, 6)), [], [])], moves))
    capture.update_state(None)
    assert torch.equal(capture.apply(logits[:3].clone()), logits[:3])
    capture.collect()
    for row, (slot, serial) in enumerate([(2, 3), (3, 4), (6, 9)]):
        assert_published(shared, slot, serial, logits[row])
    assert shared.read(0, 1) is shared.read(1, 2) is None


def test_runner_v2_rows_follow_the_index_mapping(shared, logits):
    from genlm.backend.llm.vllm._worker.capture_v2 import Capture

    capture = publishing(Capture(None, None), shared)
    assert all(capture.add_request(slot, params(ticket(slot, slot))) for slot in (1, 2, 5))
    assert not capture.add_request(2, params(None))
    capture.apply(logits[:3], SimpleNamespace(idx_mapping_np=np.array([5, 2, 1])))
    capture.collect()
    assert_published(shared, 5, 5, logits[0])
    assert_published(shared, 1, 1, logits[2])
    assert shared.read(2, 2) is None


def test_a_staged_download_fills_one_buffer(logits):
    tensors = [logits[0], logits[1, :0], logits[2, :3]]
    arrays = Download(tensors, stage=True).wait()
    assert [array.tolist() for array in arrays] == [tensor.tolist() for tensor in tensors]
    assert arrays[2].ctypes.data == arrays[0].ctypes.data + arrays[0].nbytes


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
