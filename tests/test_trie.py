import asyncio
import pickle
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from genlm.backend.tokenization import Token
from genlm.backend.trie import (
    AsyncTokenCharacterTrie,
    ParallelTokenCharacterTrie,
    TokenCharacterTrie,
)
from genlm.backend.trie._reduce import DeviceReducer

VOCAB = [Token(5, b"ab"), Token(6, b"a"), Token(7, b"ab"), Token(8, b"c")]
WS = np.array([1.0, 2.0, 4.0, 8.0])
SUMS = np.array([1, 4, 5, 2, 7, 8, 8, 15])
MAXES = np.array([1, 4, 4, 2, 4, 8, 8, 8])


class TorchTrie(TokenCharacterTrie):
    """Runs the GPU's code on whichever device there is."""

    def _make_reducer(self, plan):
        return DeviceReducer(plan, "cuda" if torch.cuda.is_available() else "cpu")


class CountingTrie(TokenCharacterTrie):
    def __init__(self, failures=0):
        super().__init__(VOCAB)
        self.batches = []
        self.failures = failures

    def batch_weight_sum(self, ws):
        self.batches.append(len(ws))
        if len(self.batches) <= self.failures:
            raise MemoryError
        return super().batch_weight_sum(ws)


class End:
    def __iter__(self):
        yield self


every_trie = pytest.mark.parametrize(
    "cls", [TokenCharacterTrie, ParallelTokenCharacterTrie, TorchTrie]
)


@st.composite
def cases(draw, weights):
    words = draw(st.lists(st.text("abc", max_size=5), max_size=20))
    row = st.lists(weights, min_size=len(words), max_size=len(words))
    vocab = [Token(100 - i, word.encode()) for i, word in enumerate(words)]
    return vocab, draw(st.lists(row, min_size=1, max_size=3))


def brute_force(trie, ws, reduce):
    def beneath(node):
        if node in trie.leaf2word:
            return [t.token_id == trie.leaf2word[node][1] for t in trie.decode]
        return [t.startswith(bytes(trie.node2prefix[node])) for t in trie.decode]

    ws = np.array(ws)
    return np.array([reduce(ws[beneath(node)].tolist()) for node in range(len(trie.children))])


@every_trie
@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(case=cases(st.just(0.0) | st.integers(-30, 30).map(lambda power: 10.0**power)))
def test_sum_matches_brute_force(cls, case):
    vocab, rows = case
    trie = cls(vocab)
    for ws, result in zip(rows, trie.batch_weight_sum(rows), strict=True):
        rtol = 1e-14 if cls is TokenCharacterTrie else 1e-7
        np.testing.assert_allclose(result, brute_force(trie, ws, sum), rtol=rtol)
        np.testing.assert_allclose(trie.weight_sum(ws), result, rtol=rtol)


@every_trie
@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(case=cases(st.just(-np.inf) | st.floats(-64, 1, width=32)))
def test_max_matches_brute_force(cls, case):
    vocab, rows = case
    trie = cls(vocab)
    for ws, result in zip(rows, trie.batch_weight_max(rows), strict=True):
        expected = brute_force(trie, ws, lambda values: max(values, default=-np.inf))
        np.testing.assert_array_equal(result, expected)
        np.testing.assert_array_equal(trie.weight_max(ws), expected)


def test_structure():
    trie = TokenCharacterTrie(VOCAB)
    assert trie.decode is VOCAB
    assert trie.root == 7
    assert {node: edges for node, edges in enumerate(trie.children) if edges} == {
        2: {(None, 0): 0, (None, 2): 1},
        4: {98: 2, (None, 1): 3},
        6: {(None, 3): 5},
        7: {97: 4, 99: 6},
    }
    assert trie.word2leaf == {(b"ab", 5): 0, (b"a", 6): 3, (b"ab", 7): 1, (b"c", 8): 5}
    assert all(type(content) is bytes for content, _ in trie.word2leaf)
    assert trie.leaf2word[3] == (b"a", 6)
    prefixes = [bytes(trie.node2prefix[node]) for node in range(8)]
    assert prefixes == [b"ab", b"ab", b"ab", b"a", b"a", b"c", b"c", b""]
    assert trie.idx_to_leaf.tolist() == [[0, 0], [1, 3], [2, 1], [3, 5]]
    assert [list(nodes) for nodes in trie.jump] == [[], [], [0, 1], [], [2, 3], [], [5], [4, 6]]
    assert trie.ordering.tolist() == [2, 4, 6, 7]


@pytest.mark.parametrize("cls", [TokenCharacterTrie, ParallelTokenCharacterTrie])
def test_mixed_items(cls):
    end = End()
    with pytest.warns(DeprecationWarning, match="plain bytes") as caught:
        trie = cls([Token(0, b"a"), b"a", b"b", ("x", "y"), "xz", end])
    assert [warning.filename for warning in caught] == [__file__]
    assert list(trie.word2leaf) == [(b"a", 0), b"a", b"b", ("x", "y"), "xz", end]
    sums = trie.weight_sum([1, 2, 4, 8, 16, 32])
    firsts = {symbol: sums[child] for symbol, child in trie.children[trie.root].items()}
    assert firsts == {97: 3, 98: 4, "x": 24, end: 32}


@pytest.mark.parametrize("item", [Token(0, b"a"), "a"])
def test_repeated_item(item):
    with pytest.raises(ValueError, match="Duplicate"):
        TokenCharacterTrie([item, item])


def test_symbol_that_clashes_with_a_leaf_edge():
    with pytest.raises(ValueError, match="reserved"):
        TokenCharacterTrie([(), ((None, 0),)])


def test_item_longer_than_the_recursion_limit():
    trie = TokenCharacterTrie([Token(0, b"a" * 5000)])
    assert trie.weight_sum([3.0]).tolist() == [3.0] * 5002


@every_trie
def test_kinds_of_weights(cls):
    trie = cls(VOCAB)
    tensor = torch.tensor(WS, requires_grad=True)
    reversed_view = WS[::-1].copy()[::-1]
    for ws in (WS, WS.astype(int), reversed_view, WS.tolist(), tensor, tensor.bfloat16()):
        assert trie.weight_sum(ws).tolist() == SUMS.tolist()
    result = trie.batch_weight_max(torch.stack([tensor, tensor]))
    assert result.tolist() == [MAXES.tolist()] * 2
    assert result.dtype == (np.float64 if cls is TokenCharacterTrie else np.float32)
    assert trie.batch_weight_sum([]).shape == (0, 8)


@every_trie
@pytest.mark.parametrize("buffer", [np.zeros(4), torch.zeros(4, dtype=torch.float64)])
def test_generators_may_refill_one_buffer(cls, buffer):
    def rows():
        for scale in (1, 2):
            np.asarray(buffer)[:] = WS * scale
            yield buffer

    trie = cls(iter(VOCAB))
    assert trie.batch_weight_sum(rows()).tolist() == [SUMS.tolist(), (2 * SUMS).tolist()]
    assert trie.batch_weight_max(rows()).tolist() == [MAXES.tolist(), (2 * MAXES).tolist()]


@every_trie
def test_bad_weights(cls):
    trie = cls(VOCAB)
    for ws in (WS[:3], WS[None], 1.0, torch.ones(1)):
        with pytest.raises(ValueError, match="each of 4 items"):
            trie.weight_sum(ws)
    for ws in (list("abcd"), None, torch.ones(4) * 1j):
        with pytest.raises(TypeError, match="real numbers"):
            trie.weight_max(ws)


@every_trie
@pytest.mark.filterwarnings("error")
def test_nan_reaches_only_its_ancestors(cls):
    sums = cls(VOCAB).batch_weight_sum([[np.inf, 2, -np.inf, 8], WS])
    assert np.flatnonzero(np.isnan(sums[0])).tolist() == [2, 4, 7]
    assert sums[1].tolist() == SUMS.tolist()


def test_devices(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert ParallelTokenCharacterTrie(VOCAB).device == "cpu"
    with pytest.raises(ValueError, match="Invalid device"):
        ParallelTokenCharacterTrie(VOCAB, device="tpu")
    with pytest.raises(ValueError, match="not available"):
        ParallelTokenCharacterTrie(VOCAB, device="cuda")


def test_visualize():
    trie = TokenCharacterTrie(VOCAB)
    assert trie.visualize().source.count("->") == 7
    assert '"7: 15"' in trie.visualize(SUMS).source
    with pytest.raises(ValueError, match="each of 8 nodes"):
        trie.visualize(WS)


def test_visualize_without_graphviz(monkeypatch):
    monkeypatch.setitem(sys.modules, "graphviz", None)
    with pytest.raises(ImportError, match="pip install graphviz"):
        TokenCharacterTrie(VOCAB).visualize()


def test_from_vocab():
    build = AsyncTokenCharacterTrie.from_vocab
    assert type(build(VOCAB, device="cpu").trie) is ParallelTokenCharacterTrie
    assert type(build(VOCAB, backend="sequential").trie) is TokenCharacterTrie
    with pytest.raises(ValueError, match="Unknown backend"):
        build(VOCAB, backend="other")


async def test_concurrent_callers_share_a_batch():
    trie = AsyncTokenCharacterTrie(CountingTrie())
    calls = [reduce(k * WS) for k in range(5) for reduce in (trie.weight_sum, trie.weight_max)]
    results = await asyncio.gather(*calls)
    np.testing.assert_array_equal(results, [k * row for k in range(5) for row in (SUMS, MAXES)])
    assert trie.trie.batches == [5]


async def test_callers_that_ask_again_at_once_stay_batched():
    trie = AsyncTokenCharacterTrie(CountingTrie())

    async def ask(k):
        for step in range(3):
            np.testing.assert_array_equal(await trie.weight_sum((k + step) * WS), (k + step) * SUMS)

    await asyncio.gather(*map(ask, range(4)))
    assert trie.trie.batches == [4, 4, 4]


@pytest.mark.parametrize("victim", range(3))
async def test_cancelled_waiter_harms_no_other(victim):
    trie = AsyncTokenCharacterTrie(CountingTrie())
    tasks = [asyncio.create_task(trie.weight_sum(WS)) for _ in range(3)]
    await asyncio.sleep(0)
    cancelled = tasks.pop(victim)
    cancelled.cancel()
    np.testing.assert_array_equal(await asyncio.gather(*tasks), [SUMS, SUMS])
    assert cancelled.cancelled()
    assert len(trie.trie.batches) == 1


async def test_bad_input_harms_no_other():
    trie = AsyncTokenCharacterTrie(CountingTrie())
    calls = map(trie.weight_sum, [WS[:2], WS, None, torch.ones(4, device="meta"), torch.tensor(WS)])
    short, first, none, dataless, second = await asyncio.gather(*calls, return_exceptions=True)
    assert (type(short), type(none)) == (ValueError, TypeError)
    assert isinstance(dataless, RuntimeError)
    np.testing.assert_array_equal([first, second], [SUMS, SUMS])


async def test_failed_batch_strands_nobody():
    trie = AsyncTokenCharacterTrie(CountingTrie(failures=1))
    calls = map(trie.weight_sum, [WS] * 3)
    failure, *others = await asyncio.gather(*calls, return_exceptions=True)
    assert isinstance(failure, MemoryError)
    np.testing.assert_array_equal(others, [SUMS, SUMS])


async def test_weights_are_copied_and_cleanup_lets_calls_finish():
    trie = AsyncTokenCharacterTrie(CountingTrie())
    ws = WS.copy()
    task = asyncio.create_task(trie.weight_sum(ws))
    await asyncio.sleep(0)
    ws[:] = 0
    await trie.cleanup()
    np.testing.assert_array_equal([task.result(), await trie.weight_sum(WS)], [SUMS, SUMS])


def test_many_loops_and_threads():
    trie = AsyncTokenCharacterTrie.from_vocab(VOCAB)
    barrier = threading.Barrier(4)

    async def ask(k):
        return await asyncio.gather(*(trie.weight_sum((k + i) * WS) for i in range(3)))

    def work(k):
        barrier.wait()
        return [asyncio.run(ask(k)) for _ in range(20)]

    with ThreadPoolExecutor(4) as pool:
        for k, results in enumerate(pool.map(work, range(4))):
            np.testing.assert_array_equal(results, [[(k + i) * SUMS for i in range(3)]] * 20)
    assert not trie._queues


async def test_pickling():
    trie = pickle.loads(pickle.dumps(AsyncTokenCharacterTrie.from_vocab(VOCAB)))
    np.testing.assert_array_equal(await trie.weight_sum(WS), SUMS)
