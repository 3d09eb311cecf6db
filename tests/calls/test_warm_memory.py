"""Memory is used again once nothing refers to it, and never before."""

import numpy as np
import pytest
import torch

from genlm.backend.llm import MockAsyncLM
from genlm.backend.llm._calls import warm_memory
from genlm.backend.llm._calls.warm_memory import WarmMemory

from ..support import assert_close, make_tokenizer

KEEPERS = {
    "a view": lambda rows: rows.flatten()[5:9],
    "an array": lambda rows: rows.numpy().ravel()[5:9],
    "DLPack": lambda rows: np.from_dlpack(rows).ravel()[5:9],
    "a storage": lambda rows: torch.empty(0).set_(rows.untyped_storage(), 5, (4,)),
}


@pytest.fixture
def lm(monkeypatch):
    monkeypatch.setattr(warm_memory, "_FEWEST", 16)
    with MockAsyncLM(make_tokenizer()) as lm:
        yield lm


@pytest.mark.parametrize("keeper", KEEPERS)
@pytest.mark.parametrize("is_batch", [False, True])
def test_any_part_of_a_result_stays_the_callers(lm, keeper, is_batch):
    def ask(n):
        if is_batch:
            return lm.batch_next_token_logprobs_sync([[n], [n, n]])
        return lm.next_token_logprobs_sync([n])

    kept = KEEPERS[keeper](ask(1))
    addresses = {ask(n).fill_(7).data_ptr() for n in range(1, 30)}
    assert_close(kept, lm._get_logprobs([1])[5:9], 0)
    assert len(addresses) <= 3  # the engine's thread may hold the last for a moment


def idle_values(memory):
    return sum(len(array) for some in memory._idle.values() for array in some)


def test_batches_of_about_one_size_share_memory():
    memory = WarmMemory()
    first = memory.take(100, 1000).base
    assert memory.take(99, 1000).base is first
    assert memory.take(50, 1000).base.size < 57_000


def test_idle_memory_is_limited_and_goes_to_the_size_in_use(monkeypatch):
    monkeypatch.setattr(warm_memory, "_MAX_IDLE", 1 << 20)
    memory = WarmMemory()
    for size in (1 << 15, 1 << 16, 3 << 16, 1 << 15):
        arrays = [memory.take(size) for _ in range(100)]
        del arrays
        assert idle_values(memory) == (1 << 20) // size * size
    memory.take(1 << 21)
    assert idle_values(memory) <= 1 << 20


def test_clear_cache_frees_it(lm):
    for n in range(3):
        lm.next_token_logprobs_sync([n])
    assert idle_values(lm._front.rows.memory)
    lm.clear_cache()
    assert not idle_values(lm._front.rows.memory)
