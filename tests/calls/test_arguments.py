"""The forms that arguments may take. Every backend shares this code, so the mock stands for all."""

import array
import asyncio
import itertools

import numpy as np
import pytest
import torch
from transformers import BatchEncoding

from genlm.backend.llm._calls import batches, validation
from genlm.backend.llm._calls.draws import DrawBuilder
from genlm.backend.llm._schedule.engine import ModelInfo

from ..support import WIDTH, assert_close
from ..support.internals import draws_of

pytestmark = pytest.mark.parametrize("backend", ["mock"])


def packed(mask, size=512):
    return np.packbits(np.pad(mask, (0, size - WIDTH)), bitorder="little").view(np.int32)


@pytest.mark.parametrize("ids", [[3], [0, 32, 97], range(1, WIDTH), range(WIDTH)])
def test_a_mask_of_integers_is_refused(lm, ids):
    mask = np.isin(np.arange(WIDTH), ids)
    ints, words = mask.astype(np.int64), packed(mask)
    forms = [ints, ints.astype(np.uint8), torch.tensor(ints), ints.tolist(), np.pad(ints, (0, 12))]
    forms += [iter(ints), list(torch.tensor(ints)), array.array("B", ints), ints.astype("u1") * 200]
    forms += [words, words.view(np.uint32)]
    forms += [words.view(np.uint8), torch.tensor(words)[None], packed(mask, 608)]
    for form in forms:
        with pytest.raises(ValueError, match=r"mask of integers.*boolean mask"):
            lm.sample_next_sync([1], form)
    advised = np.unpackbits(np.asarray(words).view(np.uint8), count=WIDTH, bitorder="little")
    assert lm.sample_next_sync([1], advised.astype(bool)).token_id in ids


@pytest.mark.parametrize("ids", [[0], [0, 1], [1, 1, 0], range(16), range(WIDTH)])
def test_ids_in_any_iterable(lm, ids):
    expected = lm.sample_next_sync([1], [i in ids for i in range(WIDTH)], seed=0)
    forms = [np.array(ids, dtype=np.int32), iter(ids), dict.fromkeys(ids), dict(enumerate(ids))]
    for form in [*forms[:3], forms[3].values(), (i in ids for i in range(WIDTH))]:
        assert lm.sample_next_sync([1], form, seed=0) == expected


@pytest.mark.parametrize("ids", [[2], [0, 32, 97], [40, 41, 5000], range(3, 32000)])
def test_at_a_real_size_a_mask_is_refused_as_a_list_too(backend, ids):
    mask = np.isin(np.arange(32000), ids)
    draws = DrawBuilder([b"a"] * 32000, ModelInfo(backend, 99, 32064), [], dict)
    words = np.packbits(mask, bitorder="little").view(np.int32)
    for form in (words.tolist(), words.astype(np.int64), mask[:20000].astype(int).tolist()):
        with pytest.raises(ValueError, match="mask of integers"):
            draws.masks(1, form)
    padded = torch.tensor([3, 4, 5] + [0] * 997, dtype=torch.int32)  # as many as a mask has words
    assert draws.masks(1, padded) == draws.masks(1, [0, 3, 4, 5])


@pytest.mark.parametrize("size", [3, 8, 15, 16, 17, 63, 100, 400, 2000])
def test_ids_may_repeat_and_be_padded(lm, size):
    """16 words or 63 bytes would be a packed mask for this model."""
    zeros = [0] * size
    anywhere = [zeros, [1] * size, [7] * size, [3, 4, 5, *zeros[3:]], [*zeros[2:], 9, 499]]
    lists = [[8, *zeros[1:]], [0, 1] * size, [0, 0, 6, *zeros[3:]]]
    forms = [*anywhere, *lists, *map(torch.tensor, anywhere + lists)]
    for ids in forms + [np.array(ids, np.int32) for ids in anywhere]:
        distinct = sorted(set(map(int, ids)))
        assert draws_of(lm).masks(1, ids) == draws_of(lm).masks(
            1, np.isin(np.arange(WIDTH), distinct)
        )
        assert np.frombuffer(draws_of(lm).stop_ids(ids, "ids"), np.int32).tolist() == distinct
    assert lm.sample_next_sync([1], zeros).token_id == 0
    assert lm.sample_sync([1], 2, zeros, seed=0) == lm.sample_sync([1], 2, [0], seed=0)


@pytest.mark.parametrize("count", [1, 2, 3])
def test_every_contexts_mask_may_be_none(lm, count):
    contexts = [[1]] * count
    for allowed in ([None] * count, itertools.repeat(None, count)):
        draws = lm.batch_sample_next_sync(contexts, allowed, seed=0)
        assert draws == lm.batch_sample_next_sync(contexts, seed=0)
    assert len(lm.batch_generate_sync(contexts, 2, allowed=[None] * count)) == count
    with pytest.raises(TypeError, match="holds a NoneType"):
        lm.batch_sample_next_sync(contexts, [None] * (count + 1))


def test_the_id_of_a_missing_token_does_not_allow_all(lm):
    allowed = [lm.tokenizer.pad_token_id]
    for call, *rest in ((lm.sample_next_sync,), (lm.generate_sync, 2), (lm.stream_sync, 2)):
        with pytest.raises(TypeError, match="holds a NoneType"):
            call([1], *rest, allowed=allowed)


def through_one_buffer(items, make):
    """Each item in turn, written into the same list, set, array or tensor."""
    buffer = make(items[0])
    for item in items:
        if isinstance(buffer, set):
            buffer.clear()
            buffer.update(item)
        else:
            buffer[slice(None) if isinstance(buffer, list) else ...] = make(item)
        yield buffer


@pytest.mark.parametrize("make", [list, set, np.array, torch.tensor])
def test_a_generator_of_masks_may_refill_one_buffer(lm, make):
    ids = [[5], [6], [7]]
    booleans = [[token in each for token in range(WIDTH)] for each in ids]
    for masks in (ids,) if make is set else (ids, booleans):
        draws = lm.batch_sample_next_sync([[1]] * 3, through_one_buffer(masks, make))
        assert [[drawn.token_id] for drawn in draws] == ids
        made = lm.batch_generate_sync([[1]] * 3, 1, allowed=through_one_buffer(masks, make))
        assert [generation.token_ids for generation in made] == ids


@pytest.mark.parametrize("make", [np.array, torch.tensor])
def test_a_generator_of_ids_may_refill_one_scalar(lm, make):
    ids = lm.sample_sync([1], 3, [], seed=0)
    assert lm.sample_sync([1], 3, through_one_buffer(ids, make), seed=0) == []
    generation = lm.generate_sync([1], 3, stop_ids=through_one_buffer(ids, make), seed=0)
    assert generation.token_ids == ids[:1]
    expected = lm.sample_next_sync([1], ids, seed=0)
    for items in (ids, [token in ids for token in range(WIDTH)]):
        assert lm.sample_next_sync([1], through_one_buffer(items, make), seed=0) == expected
    assert lm.batch_sample_next_sync([[1]], [through_one_buffer(ids, make)], seed=0) == [expected]


@pytest.mark.parametrize("make", [list, np.array, torch.tensor])
def test_a_generator_of_contexts_may_refill_one_buffer(lm, make):
    contexts = [[1, 2], [3, 4], [5, 6]]
    rows = lm.batch_next_token_logprobs_sync(through_one_buffer(contexts, make))
    assert_close(rows, lm.batch_next_token_logprobs_sync(contexts))
    scores = lm.batch_score_sync((ids, ids) for ids in through_one_buffer(contexts, make))
    assert_close(torch.stack(scores), torch.stack([lm.score_sync(ids, ids) for ids in contexts]))


async def test_no_argument_is_read_after_a_call_first_waits(lm):
    def start(context, ids, mask, words, stop):
        settings = {"allowed": mask, "stop_ids": ids, "stop": stop, "seed": 0}
        stream = lm.stream(context, 9, **settings)

        async def streamed():
            return [step.token_id async for step in stream]

        calls = [
            lm.token_logprobs(context, ids),
            lm.score(context, ids),
            lm.sample_next(context, mask, seed=0),
            lm.batch_sample_next([context], bitmask=words, seed=0),
            lm.sample(context, 9, ids, seed=0),
            lm.generate(context, 9, **settings),
            streamed(),
        ]
        return asyncio.gather(*calls)

    mask = np.arange(WIDTH) % 2 == 0
    arguments = [torch.tensor([1, 2]), np.array([3, 4]), mask, packed(mask), ["never"]]
    expected = await start(*arguments)
    pending = start(*arguments)
    await asyncio.sleep(0)
    for argument in arguments[:4]:
        argument[:] = 0
    arguments[4][:] = lm.byte_vocab
    assert repr(await pending) == repr(expected)


async def test_stop_ids_from_a_generator(lm):
    assert await lm.sample([1], 5, (i for i in range(WIDTH))) == []


@pytest.mark.parametrize(
    ("context", "message"),
    [(BatchEncoding({"input_ids": [1]}), r"\['input_ids'\]"), ([None], "bos_token_id")],
)
def test_a_common_slip_is_named(lm, context, message):
    with pytest.raises(TypeError, match=message):
        lm.next_token_logprobs_sync(context)


def test_a_long_context_is_refused_unread(lm):
    for call in (lm.next_token_logprobs_sync, lambda ids: lm.score_sync([1], ids)):
        with pytest.raises(ValueError, match="max_context_length"):
            call(range(-1, 10**12))


def test_endless_input_is_refused(lm, monkeypatch):
    monkeypatch.setattr(validation, "MAX_BATCH_SIZE", 100)
    monkeypatch.setattr(batches, "MAX_BATCH_TOKENS", 1000)
    for call, message in (
        (lambda: lm.batch_next_token_logprobs_sync(itertools.repeat([1])), "100 items"),
        (lambda: lm.batch_score_sync(itertools.repeat(([1], [2]))), "100 items"),
        (lambda: lm.batch_next_token_logprobs_sync(itertools.repeat([1] * 50)), "1,000 tokens"),
        (lambda: lm.sample_next_sync([1], itertools.repeat(5)), "4,194,304 ids"),
        (lambda: lm.sample_next_sync([1], itertools.repeat([5])), "at least 2 rows for 1"),
    ):
        with pytest.raises(ValueError, match=message):
            call()
