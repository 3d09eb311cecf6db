"""What every backend promises about rows."""

import asyncio
import importlib.metadata
import re
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import genlm.backend
from genlm.backend import load_model_by_name
from genlm.backend.llm import BackendError, ModelClosedError, QueryResetError

from ..support import WIDTH, assert_close, assert_rows, counted, load, tokens
from ..support.backends import OPTIONS


@pytest.mark.equivalence
async def test_row(lm, oracle, rng):
    context = tokens(rng, 9)
    row = await lm.next_token_logprobs(context)
    assert (row.shape, row.dtype, row.device.type) == ((WIDTH,), torch.float32, "cpu")
    assert len(lm.byte_vocab) == len(lm.str_vocab) == WIDTH
    assert not row.requires_grad
    assert_close(row.logsumexp(0), 0.0, 1e-5)
    assert_close(row, oracle.row(context))


@pytest.mark.equivalence
async def test_batch_keeps_order_with_duplicates_and_unequal_lengths(lm, oracle, rng):
    contexts = [tokens(rng, n) for n in (40, 1, 7, 33)]
    contexts += [contexts[2], contexts[0][:5]]
    assert_rows(await lm.batch_next_token_logprobs(contexts), contexts, oracle)
    lm.clear_cache()
    assert_rows(lm.batch_next_token_logprobs_sync(contexts), contexts, oracle)


async def test_empty_batch(lm):
    for rows in (await lm.batch_next_token_logprobs([]), lm.batch_next_token_logprobs_sync([])):
        assert (rows.shape, rows.dtype) == ((0, WIDTH), torch.float32)


@pytest.mark.parametrize(
    "convert",
    [
        tuple,
        np.array,
        torch.tensor,
        lambda ids: np.array(ids, dtype=np.uint16),
        lambda ids: list(np.array(ids)),
        lambda ids: list(torch.tensor(ids)),
    ],
)
async def test_any_sequence_of_ints_is_a_context(lm, oracle, rng, convert):
    context = [0, 1, *tokens(rng, 4)]
    assert_close(await lm.next_token_logprobs(convert(context)), oracle.row(context))


async def test_a_matrix_is_a_batch(lm, oracle, rng):
    contexts = [tokens(rng, 4) for _ in range(3)]
    assert_rows(await lm.batch_next_token_logprobs(torch.tensor(contexts)), contexts, oracle)


async def test_context_is_copied_on_entry(lm, oracle, rng):
    context = tokens(rng, 6)
    expected = oracle.row(context)
    task = asyncio.create_task(lm.next_token_logprobs(context))
    await asyncio.sleep(0)
    context.append(3)
    assert_close(await task, expected)


async def test_rows_belong_to_their_callers(lm, oracle, rng):
    context = tokens(rng, 6)
    first, twin = await asyncio.gather(*[lm.next_token_logprobs(context) for _ in range(2)])
    kept = twin.clone()
    first.zero_()
    (await lm.next_token_logprobs(context)).zero_()
    await lm.batch_next_token_logprobs([tokens(rng, 3) for _ in range(8)])
    assert torch.equal(twin, kept)
    assert torch.equal(await lm.next_token_logprobs(context), kept)


@pytest.mark.parametrize(
    ("context", "error", "message"),
    [
        ([WIDTH], ValueError, "500 .* out of range: 0 to 499"),
        ([3, -1], ValueError, "-1 .* out of range"),
        ([2**70], ValueError, "out of range"),
        ([2**31 + 5], ValueError, "out of range"),
        (np.array([2**32 + 5]), ValueError, "out of range"),
        ([1.0], TypeError, "integer.*float"),
        ([2, None], TypeError, "integer.*NoneType"),
        ([2, True], TypeError, "integer.*bool"),
        (torch.tensor([1.0]), TypeError, "integer.*float"),
        (torch.tensor([True]), TypeError, "integer.*bool"),
        ("hello", TypeError, "not text"),
        (b"hello", TypeError, "not text"),
        (["hello"], TypeError, "integer.*str"),
        ([[1, 2]], TypeError, "flat.*list"),
        ([torch.tensor([1, 2])], TypeError, "flat.*list"),
        (torch.tensor([[1, 2]]), TypeError, "one-dimensional"),
        ({1, 2}, TypeError, "sequence.*set"),
        (7, TypeError, "sequence.*int"),
    ],
)
async def test_bad_context_fails_its_caller_alone(lm, oracle, rng, context, error, message):
    good = tokens(rng, 4)
    with counted(lm) as used:
        neighbour = asyncio.create_task(lm.next_token_logprobs(good))
        await asyncio.sleep(0)
        with pytest.raises(error, match=message):
            await lm.next_token_logprobs(context)
        with pytest.raises(error, match=message):
            await lm.batch_next_token_logprobs([tokens(rng, 4), context])
        assert_close(await neighbour, oracle.row(good))
    assert used.rows_served == 1


async def test_empty_context(lm, backend):
    if backend == "mock":
        assert (await lm.next_token_logprobs([])).isfinite().all()
    else:
        with pytest.raises(ValueError, match=r"empty.*BOS"):
            await lm.next_token_logprobs([])


async def test_longest_context(lm, oracle, rng):
    context = tokens(rng, lm.max_context_length)
    assert_close(await lm.next_token_logprobs(context), oracle.row(context))
    with pytest.raises(ValueError, match=rf"max_context_length \({lm.max_context_length}\)"):
        await lm.next_token_logprobs([*context, 1])


async def test_unknown_adapter(lm, backend):
    with pytest.raises(ValueError, match=r"'nobody'.*add_new_lora"):
        await lm.next_token_logprobs([1], lora_name="nobody")
    if backend != "remote":  # where an empty batch never reaches the server, which has the names
        with pytest.raises(ValueError, match="'nobody'"):
            await lm.batch_next_token_logprobs([], lora_name="nobody")


async def test_duplicates_are_computed_once_and_repeats_are_cached(lm, rng):
    context = tokens(rng, 5)
    with counted(lm) as used:
        rows = await asyncio.gather(*[lm.next_token_logprobs(context) for _ in range(6)])
    assert (used.rows_served, used.forward_steps, used.cache_hits) == (6, 1, 0)
    assert used.tokens_computed <= 5
    lm.clear_kv_cache()
    with counted(lm) as used:
        again = await lm.next_token_logprobs(context)
    assert (used.forward_steps, used.cache_hits) == (0, 1)
    assert all(torch.equal(row, again) for row in rows)
    lm.clear_cache()
    with counted(lm) as used:
        await lm.next_token_logprobs(context)
    assert (used.forward_steps, used.cache_hits) == (1, 0)


async def test_callers_at_different_depths_share_a_step(lm, rng):
    async def nested(depth):
        if depth:
            return await asyncio.gather(nested(depth - 1))
        return await lm.next_token_logprobs(tokens(rng, 3))

    with counted(lm) as used:
        await asyncio.gather(*[nested(depth) for depth in (0, 2, 3, 5)])
    assert used.forward_steps == 1


@pytest.mark.parametrize("rounds", [1, 6])
async def test_cancelling_one_waiter_spares_its_twin(lm, oracle, rng, rounds):
    context = tokens(rng, 50)
    doomed, twin = (asyncio.create_task(lm.next_token_logprobs(context)) for _ in range(2))
    for _ in range(rounds):
        await asyncio.sleep(0)
    doomed.cancel()
    assert_close(await twin, oracle.row(context))


async def test_reset_fails_waiting_calls_and_no_later_one(lm, oracle, rng):
    context = tokens(rng, 5)
    task = asyncio.create_task(lm.next_token_logprobs(context))
    await asyncio.sleep(0)
    lm.reset_async_queries()
    with pytest.raises(QueryResetError):
        await task
    assert_close(await lm.next_token_logprobs(context), oracle.row(context))


async def test_blocking_call_inside_a_loop_with_others_waiting(lm, oracle, rng):
    context = tokens(rng, 5)
    task = asyncio.create_task(lm.next_token_logprobs(context))
    await asyncio.sleep(0)
    assert torch.equal(lm.next_token_logprobs_sync(context), await task)
    assert_close(await task, oracle.row(context))


def test_one_loop_after_another(lm, oracle, rng):
    async def abandon(context):
        return asyncio.create_task(lm.next_token_logprobs(context))

    for context in (tokens(rng, 4), tokens(rng, 5)):
        asyncio.run(abandon(context))
        assert_close(asyncio.run(lm.next_token_logprobs(context)), oracle.row(context))


def test_loops_on_several_threads(lm, oracle, rng):
    sequences = [tokens(rng, 12) for _ in range(4)]
    together = threading.Barrier(len(sequences))

    async def walk(ids):
        together.wait()
        return [await lm.next_token_logprobs(ids[: n + 1]) for n in range(len(ids))]

    with ThreadPoolExecutor(len(sequences)) as pool:
        walks = list(pool.map(lambda ids: asyncio.run(walk(ids)), sequences))
    for ids, rows in zip(sequences, walks, strict=True):
        assert_close(torch.stack(rows), oracle.rows(ids))


def test_repr_and_version(lm, backend, tiny_model):
    kinds = {"mock": "none", "custom": "none", "vllm": "token", "llama_cpp": "token"}
    reuse = kinds.get(backend, "packed")
    details = f"backend={backend}, dtype=float32, kv_reuse={reuse}"
    due = f"<{type(lm).__name__} {tiny_model!r}: {details}>"
    assert re.fullmatch(
        r"<RemoteLM at ws://127.0.0.1:\d+/>" if backend == "remote" else re.escape(due), repr(lm)
    )
    assert genlm.backend.__version__ == importlib.metadata.version("genlm-backend")


async def test_options_and_closing(backend, tiny_model, rng):
    options = OPTIONS[backend] | {"cache_size": 0, "device": "meta"}
    async with load(tiny_model, backend, options) as lm:
        for _ in range(2):
            assert (await lm.next_token_logprobs([1, 2])).device.type == "meta"
        assert (lm.stats.cache_hits, lm.stats.forward_steps) == (0, 2)
        pending = asyncio.create_task(lm.next_token_logprobs(tokens(rng, 5)))
        await asyncio.sleep(0)
    lm.cleanup()
    for call in (pending, lm.next_token_logprobs([1]), lm.sample([1], 0, []), lm.batch_score([])):
        with pytest.raises(ModelClosedError):
            await call
    with pytest.raises(ModelClosedError):
        lm.batch_next_token_logprobs_sync([])
    assert issubclass(ModelClosedError, BackendError)
    assert issubclass(BackendError, RuntimeError)


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"cache_size": -1}, ValueError),
        ({"cache_size": "many"}, TypeError),
        ({"cach_size": 1}, TypeError),
        ({"device": "abacus"}, ValueError),
    ],
)
@pytest.mark.parametrize("backend", [name for name in OPTIONS if name not in ("custom", "remote")])
def test_options_are_checked_before_anything_is_loaded(backend, tmp_path, options, error):
    with pytest.raises(error, match=next(iter(options))):
        load_model_by_name(str(tmp_path), backend, options)
